"""A Stable-Baselines3 model in memory, saved as it is now and read as any other zip is."""

import io
import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evalsvc.checkpoints.formats.detect import blaming, read_contents
from evalsvc.checkpoints.formats.vecnormalize import own_name
from evalsvc.checkpoints.load import Describe, make_agent
from evalsvc.checkpoints.reading import Reading, read_spec
from evalsvc.live.env import atari_training, is_live_env, read_live_env
from evalsvc.spec.agent import Agent
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.child_process import pickled
from evalsvc.system.content_hash import content_hash
from evalsvc.system.files import atomic_path
from evalsvc.system.user_code import running

log = logging.getLogger("evalsvc")


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedModel:
    name: str
    archive: bytes
    statistics: bytes | None
    """VecNormalize's."""
    stated: Reading
    """What its environments show and its zip does not."""
    q_network: Any
    """A copy, where the zip does not describe it."""

    def write(self, path: Path) -> None:
        for file, content in ((own_name(path), self.statistics), (path, self.archive)):
            if content is None:
                file.unlink(missing_ok=True)
            else:
                with atomic_path(file) as partial:
                    partial.write_bytes(content)


def from_live_objects(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An SB3 model becomes a `SavedModel`, and an environment object becomes options."""
    options, rules = with_live_env(source, options)
    return save_model(source, rules) if _is_sb3_model(source) else source, options


def with_live_env(source: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options, with the model's own environment if they name none; and its Atari rules."""
    env = options.get("env")
    if env is None and options.get("env_kwargs"):
        return options, {}
    if env is None and options.get("env_factory") is None and _is_sb3_model(source):
        env = source.get_env()
    if not is_live_env(env):
        return options, {}
    live = read_live_env(env)
    return options | {"env": live.env_id, "env_factory": live.factory}, live.rules


def save_model(model: Any, rules: dict[str, Any]) -> SavedModel:
    name, archive = f"<{type(model).__name__}>", io.BytesIO()
    with running(f"Saving {name}"):
        model.save(archive)
    env, normaliser = model.get_env(), model.get_vec_normalize_env()
    training = {} if env is None else atari_training(env)
    return SavedModel(
        name=name,
        archive=archive.getvalue(),
        statistics=None if normaliser is None else pickled(normaliser),
        stated=Reading.checked(rules | training, "Its environment"),
        q_network=_own_q_network(model.policy),
    )


def read_saved_model(saved: SavedModel, options: EvaluateOptions, describe: Describe) -> Agent:
    with blaming(saved.name):
        with TemporaryDirectory() as folder:
            saved.write(path := Path(folder, "model.zip"))
            log.addFilter(about_others := lambda record: folder not in record.getMessage())
            try:
                contents = read_contents(saved.archive, path)
            finally:
                log.removeFilter(about_others)
        if options.model is None and saved.q_network is not None:
            options = options.model_copy(update={"model": saved.q_network})
        spec = saved.stated.under(read_spec(options.spec)) if options.spec else saved.stated
        # Of the weights, since the zip also holds the time at which it was saved.
        digest = content_hash([contents.body, contents.stated.digest()])
        return make_agent(contents, Path(saved.name), digest, spec, options, describe)


def _is_sb3_model(source: Any) -> bool:
    return any(kind.__name__ == "BaseAlgorithm" for kind in type(source).__mro__)


def _own_q_network(policy: Any) -> Any:
    from evalsvc.networks.user import private_copy

    network = getattr(policy, "q_net", None)
    parts = network.modules() if network else ()
    stock = all(
        type(part).__module__.startswith(("stable_baselines3.", "torch.")) for part in parts
    )
    return None if stock else private_copy(network)
