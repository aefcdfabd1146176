"""A Stable-Baselines3 model in memory, saved as it is now. A training loop imports little here."""

import copy
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsvc.live.env import (
    USE_A_FACTORY,
    atari_training,
    is_live_env,
    read_live_env,
    wrappers_in_the_model,
)
from evalsvc.system.child_process import pickled
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path
from evalsvc.system.user_code import running

LIBRARIES = ("stable_baselines3.", "sb3_contrib.", "torch.")


@dataclass(frozen=True, slots=True, kw_only=True)
class SavedModel:
    name: str
    archive: bytes
    statistics: bytes | None
    """VecNormalize's."""
    stated: dict[str, Any]
    """What its environments show and its zip does not, as the keys of a spec."""
    own_policy: Any
    """A copy, where it holds code that the zip does not describe."""

    def write(self, path: Path) -> None:
        from evalsvc.checkpoints.formats.vecnormalize import own_name

        for file, content in ((own_name(path), self.statistics), (path, self.archive)):
            if content is None:
                file.unlink(missing_ok=True)
            else:
                with atomic_path(file) as partial:
                    partial.write_bytes(content)


def from_live_objects(source: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An SB3 model becomes a `SavedModel`, and an environment object becomes options."""
    if _is_a(source, "BasePolicy") and getattr(source, "optimizer", None):
        raise BadInput(f"This is a {type(source).__name__}. Give the model, not model.policy.")
    left_out = wrappers_in_the_model(options.get("env"))
    options, rules = with_live_env(source, options)
    if _is_a(source, "BaseAlgorithm"):
        return save_model(source, rules, left_out.get("VecNormalize")), options
    if left_out or rules:
        raise BadInput(
            f"evalsvc follows {next(iter(left_out), 'AtariWrapper')} only for a live SB3 model. "
            f"Give that model, or the environment's id. Otherwise: {USE_A_FACTORY}"
        )
    return source, options


def with_live_env(source: Any, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options, with the model's own environment if they name none; and its Atari rules."""
    env = options.get("env")
    if env is None and options.get("env_kwargs"):
        return options, {}
    if env is None and options.get("env_factory") is None and _is_a(source, "BaseAlgorithm"):
        env = source.get_env()
    if not is_live_env(env):
        return options, {}
    if options.get("env_factory") is not None:
        raise BadInput("Both an environment object and env_factory= are given. Leave one out.")
    live = read_live_env(env)
    return options | {"env": live.env_id, "env_factory": live.factory}, live.rules


def save_model(model: Any, rules: dict[str, Any], normaliser: Any = None) -> SavedModel:
    """`normaliser` is for a model that was loaded without its own."""
    name, archive = f"<{type(model).__name__}>", io.BytesIO()
    with running(f"Saving {name}"):
        model.save(archive)
    env, normaliser = model.get_env(), model.get_vec_normalize_env() or normaliser
    return SavedModel(
        name=name,
        archive=archive.getvalue(),
        statistics=None if normaliser is None else pickled(normaliser),
        stated=({} if env is None else atari_training(env)) | rules,
        own_policy=None if _is_stock(model.policy) else _private_policy(model.policy),
    )


def _is_a(source: Any, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith(LIBRARIES)
        for kind in type(source).__mro__
    )


def _is_stock(policy: Any) -> bool:
    from evalsvc.checkpoints.structure.modules import TORCH_ACTIVATIONS

    activation = getattr(policy, "activation_fn", None)
    known = activation is None or getattr(activation, "__name__", "") in TORCH_ACTIVATIONS
    return known and all(type(part).__module__.startswith(LIBRARIES) for part in policy.modules())


def _private_policy(policy: Any) -> Any:
    from evalsvc.networks.user import private_copy

    bare = copy.copy(policy)
    bare.optimizer = None
    if hasattr(policy, "action_dist"):  # It keeps its last batch, with the gradients' graph.
        bare.action_dist = type(policy.action_dist)(policy.action_dist.action_dim)
    return private_copy(bare)
