"""The options of an evaluation, the same from the command line, Python and HTTP."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from evalsvc.spec.atari import Serve
from evalsvc.spec.base import AnyCase, Frozen, Probability, StepCount
from evalsvc.spec.env_kwargs import EnvKwargs
from evalsvc.spec.protocol import EnvId, Risk
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.search import Simulations
from evalsvc.spec.tags import Tags
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB
from evalsvc.system.user_code import Code

MAX_EPISODES = 1_000_000
MAX_WORKERS = 512
MAX_INFO_KEYS = 100

TRAINING_FACTS = ("gamma", "reward_clip", "life_loss_terminal", "arm")
Points = Annotated[float, Field(ge=-1e15, le=1e15)]
Device = Literal["auto", "cuda", "cpu"]
InfoKey = Annotated[str, Field(min_length=1, max_length=200)]
InfoKeys = Annotated[
    tuple[InfoKey, ...],
    Field(max_length=MAX_INFO_KEYS),
    BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys),
]


def split_env(given: Mapping[str, Any]) -> dict[str, Any]:
    """With `env="MODULE:ID"` as `env_module` and `env`."""
    module, colon, env_id = str(given.get("env")).partition(":")
    return {**given, **({"env_module": module, "env": env_id} if module and colon else {})}


def refuse_module(settings: Mapping[str, Any], file: Path | None) -> None:
    if "env_module" in split_env(settings):
        raise BadInput(f"{file} names a module, which a file may not. Give --env MODULE:ID.")


class EvaluateOptions(Frozen):
    # How to read the checkpoint
    env: EnvId | None = None
    env_module: str | None = None
    """Of `env="MODULE:ID"`."""
    env_kwargs: EnvKwargs = Field(default={})
    assume: Annotated[str, AnyCase] | None = None
    spec: Path | None = None
    model: Code | None = None
    env_factory: Code | None = None
    gamma: Probability | None = None
    reward_clip: bool | None = None
    life_loss_terminal: bool | None = None
    arm: Annotated[int, Field(ge=0)] | None = None
    # How to play
    episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 30
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    protocol: str | Path | None = None
    epsilon: Probability | None = None
    max_steps: StepCount | None = None
    serve: Serve | None = None
    risk: Risk | None = None
    noisy: bool | None = None
    action_mask: bool | None = None
    sample: bool | None = None
    simulations: Simulations | None = None
    score_range: tuple[Points, Points] | None = None
    # What to keep
    info: InfoKeys = ()
    distributions: bool = False
    diagnostics: bool = False
    step: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    tags: Tags = Field(default={})
    # Where to run
    device: Annotated[Device, AnyCase] = "auto"
    precision: Annotated[Precision, AnyCase] = "fp32"
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    cluster: str | None = None
    step_timeout: Annotated[float, Field(gt=0)] = 60
    # Where results go
    db: Path = DEFAULT_DB
    evidence: Path | None = None
    no_cache: bool = False

    @model_validator(mode="before")
    @classmethod
    def _module_apart(cls, given: Any) -> Any:
        return split_env(given) if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _range_is_in_order(self) -> Self:
        if self.score_range and self.score_range[0] >= self.score_range[1]:
            raise ValueError("--score-range is the lowest score, then the highest")
        return self

    def refuse_step_of_many(self) -> None:
        if self.step is not None:
            raise BadInput("--step is one checkpoint's, but there are several. Leave it out.")

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.episodes)
