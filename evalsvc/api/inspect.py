"""Shows what a checkpoint holds and leaves open, and drafts its spec."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsvc.api.try_readings import no_warnings, try_readings
from evalsvc.checkpoints.candidates import ACTIVATIONS, Settings, open_keys
from evalsvc.checkpoints.formats.detect import blaming, parsing, read_bytes, read_contents
from evalsvc.checkpoints.functions import function_named
from evalsvc.checkpoints.hub import fetched
from evalsvc.checkpoints.load import find_spec, make_agent, resolve, stated_by_flags
from evalsvc.checkpoints.outline import outline
from evalsvc.checkpoints.reading import Reading, Undecided, as_toml
from evalsvc.evaluation.reading import Describer
from evalsvc.rollout.pool import Progress
from evalsvc.spec.agent import Agent
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.inspection import Inspection, TriedReading
from evalsvc.system.errors import BadInput

_OPEN_WITHOUT_ENV: dict[str, list[Any]] = {
    "activation": [*ACTIVATIONS],
    "scaling": ["none", "minmax"],
}
_STANDARD = {
    "activation": "relu",
    "scaling": "standard",
    "order": "action_major",
    "centring": "mean",
    "cell_activation": "none",
    "previous_reward": "raw",
    "pixels": "gymnasium",
}
_EXAMPLES = {"env": "ID", "gamma": 0.99, "reward_clip": False, "life_loss_terminal": False}


def inspect(
    path: str | Path,
    *,
    probe: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **given: Any,
) -> Inspection:
    """`probe` plays a few episodes under each plausible reading. Nothing is stored."""
    path, options = Path(fetched(path)), EvaluateOptions.checked(given, "Options")
    with blaming(path):
        if function_named(path):
            raise BadInput("it is a function, with no weights to show. Evaluate it instead.")
        file = _File(path, options)
        contents, env = file.contents, None
        with parsing():
            layers = outline(contents, contents.stated.under(file.spec))
        settled = file.spec.under(stated_by_flags(options)).stated()
        known = contents.stated.stated() | settled
        problem, probed, undecided = None, list[TriedReading](), Settings()
        assumed = {key: values for key, values in _OPEN_WITHOUT_ENV.items() if key not in known}
        try:
            if probe or "env" in known or options.env_factory:
                with no_warnings():  # making the agent gives them
                    reading, env = resolve(contents, file.spec, options, file.describe)
                known = reading.stated() | ({} if env.atari else {"life_loss_terminal": False})
                if probe:
                    stated = set(known) if file.is_open else None
                    probed = try_readings(file.agent, env, stated, options, progress)
                best = probed[0].settings if probed else {}
                settled |= best
                assumed = open_keys(file.agent(best), env, {*known, *best})
        except BadInput as error:
            if probe or (env is None and options.env):
                raise
            problem = str(error)
            undecided = error.choices[0] if isinstance(error, Undecided) and error.choices else {}
    assumed = assumed if file.is_open else {}
    undecided |= {key: value for key, value in _EXAMPLES.items() if key not in known}
    return Inspection(
        path=str(path),
        format=contents.format,
        describes_itself=contents.describes_itself,
        algorithm=contents.algorithm,
        train_steps=contents.step,
        train_seed=contents.seed,
        parameters=sum(layer.parameters for layer in layers),
        layers=layers,
        stated=contents.stated.stated(),
        open=(*undecided, *assumed),
        problem=problem,
        draft_spec=_draft(settled, assumed, undecided),
        probed=tuple(probed),
    )


class _File:
    """Read once, to make an agent of under any number of readings."""

    def __init__(self, path: Path, options: EvaluateOptions) -> None:
        self._path, self._options = path, options
        self.contents = read_contents(read_bytes(path), path)
        self.spec = find_spec(path, self.contents, options) or Reading()
        self.describe = Describer(options)
        # A foreign ONNX file holds its network, but not how its input was prepared.
        self.is_open = not self.contents.describes_itself or not self.contents.stated.stated()

    def agent(self, settings: Settings) -> Agent:
        spec = self.spec.under(Reading(**settings))
        return make_agent(self.contents, self._path, "", spec, self._options, self.describe)


def _draft(settled: Settings, assumed: dict[str, list[Any]], undecided: Settings) -> str:
    """What cannot be assumed is commented out, so that saving the draft states no such guess."""
    lines = as_toml(settled)
    for key, others in assumed.items():
        lines.append(f"{as_toml({key: _STANDARD[key]})[0]}  # assumed; or {', '.join(others)}")
    lines += [f"# {line}" for line in as_toml(undecided)]
    return "".join(f"{line}\n" for line in lines)
