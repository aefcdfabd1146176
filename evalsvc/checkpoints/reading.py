"""How to read a checkpoint: what its file, an assumption, a spec or a flag states."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.atari import Grey, Pixels
from evalsvc.spec.base import AnyCase, Probability
from evalsvc.spec.network import Activation, Centring, HeadKind, RewardInput
from evalsvc.spec.protocol import PlaySettings
from evalsvc.system.errors import BadInput
from evalsvc.system.files import read_settings

_Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,))
_AnySpelling = BeforeValidator(
    lambda word: word.strip().lower().replace("-", "_") if isinstance(word, str) else word
)
_Activation = Annotated[Activation, _AnySpelling]
_Numbers = Annotated[tuple[float, ...], Field(min_length=1), _Listed]
_Names = Annotated[tuple[str, ...], _Listed]
_Count = Annotated[int, Field(ge=1, le=10_000)]
SCALING_KEYS = ("scaling", "offset", "divisor")
_PIXEL_KEYS = {"pixels": "pipeline"} | {key: key for key in ("size", "stack", "crop", "grey")}


class Undecided(BadInput):
    """Several readings fit. Each of `choices` is a setting that would decide."""

    def __init__(self, message: str, choices: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(message)
        self.choices = list(choices)


def either(key: str, *values: Any) -> list[dict[str, Any]]:
    return [{key: value} for value in values]


def as_toml(settings: dict[str, Any]) -> list[str]:
    """A line for each setting. For text, numbers and lists of them, JSON is TOML."""
    single = {k: v[0] for k, v in settings.items() if k == "activation" and len(v) == 1}
    return [f"{key} = {json.dumps(value)}" for key, value in (settings | single).items()]


class Reading(PlaySettings):
    """The keys of a spec. Null means unsaid, and then standard holds."""

    # How it was trained
    gamma: Probability | None = None
    reward_clip: bool | Annotated[Literal["sign"], AnyCase] | None = None
    life_loss_terminal: bool | None = None
    reward_limit: Annotated[float, Field(gt=0)] | None = None
    reward_scale: Annotated[float, Field(gt=0)] | None = None
    normalised_rewards: bool | None = None
    unknown_output: bool | None = None
    value_rescaling: Annotated[float, Field(ge=0)] | None = None
    arm: Annotated[int, Field(ge=0)] | None = None
    beta: Annotated[float, Field(ge=0)] | None = None
    # What it saw
    pixels: Annotated[str, AnyCase] | None = None
    size: int | None = None
    stack: int | None = None
    crop: tuple[int, int, int, int] | None = None
    grey: Grey | None = None
    scaling: Annotated[Literal["standard", "none", "minmax", "symmetric"], AnyCase] | None = None
    offset: _Numbers | None = None
    divisor: _Numbers | None = None
    clip: Annotated[float, Field(gt=0)] | None = None
    # Which weights, and how they are wired
    network: str | None = None
    ignore: _Names | None = None
    torso: _Names | None = None
    value_stream: _Names | None = None
    q_stream: _Names | None = None
    embedding: str | None = None
    lookup: bool | None = None
    impala: bool | None = None
    previous: Annotated[tuple[Literal["action", "reward"], ...], _Listed] | None = None
    previous_reward: Annotated[RewardInput, AnyCase] | None = None
    # What weights cannot tell
    activation: Annotated[tuple[_Activation, ...], Field(min_length=1), _Listed] | None = None
    feature_activation: _Activation | None = None
    lookup_activation: _Activation | None = None
    cell_activation: _Activation | None = None
    output_activation: _Activation | None = None
    strides: Annotated[tuple[_Count, ...], Field(min_length=1), _Listed] | None = None
    padding: Annotated[tuple[Annotated[int, Field(ge=0, le=64)], ...], _Listed] | None = None
    pool: Annotated[tuple[_Count, ...], Field(min_length=1), _Listed] | None = None
    flatten: Annotated[Literal["chw", "hwc"], AnyCase] | None = None
    norm_position: Annotated[Literal["before", "after"], AnyCase] | None = None
    norm_epsilon: Annotated[float, Field(gt=0, le=1)] | None = None
    centring: Annotated[Centring, AnyCase] | None = None
    head: Annotated[Literal[HeadKind, "policy"], AnyCase] | None = None
    order: Annotated[Literal["action_major", "quantile_major"], _AnySpelling] | None = None
    v_min: float | None = None
    v_max: float | None = None
    quantiles: _Count | None = None
    taus: Annotated[tuple[Probability, ...], Field(min_length=1, max_length=10_000)] | None = None
    first_cosine: Literal[0, 1] | None = None
    # ONNX files
    output: str | None = None
    value_output: str | None = None
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = None

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        if self.divisor and 0 in self.divisor:
            raise ValueError("a divisor cannot be 0")
        return self

    @classmethod
    def of(cls, play: PlaySettings, training: TrainingFacts, pixels: Pixels | None) -> Self:
        seen = {key: getattr(pixels, name) for key, name in _PIXEL_KEYS.items() if pixels}
        if seen.get("pixels") != "cleanrl":
            seen.pop("grey", None)
        return cls(**play.model_dump(), **training.model_dump(), **seen)

    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def under(self, other: "Reading") -> Self:
        """This reading, except where `other` says otherwise."""
        return self.overridden_by(other)

    def play(self) -> PlaySettings:
        return PlaySettings(**self.model_dump(include=set(PlaySettings.model_fields)))

    def training(self) -> TrainingFacts:
        facts = self.model_dump(include=set(TrainingFacts.model_fields))
        # With no gamma, nothing is set against a return.
        return TrainingFacts(**facts | ({"gamma": None} if self.normalised_rewards else {}))

    def screen(self) -> Pixels:
        stated = self.stated()
        grey = stated.pop("grey", "opencv")
        if self.pixels == "cleanrl":
            stated["grey"] = grey
        return Pixels.checked(
            {name: stated[key] for key, name in _PIXEL_KEYS.items() if key in stated}, "its pixels"
        )


NETWORK_KEYS = frozenset(Reading.model_fields) - {
    *PlaySettings.model_fields,
    *TrainingFacts.model_fields,
    *_PIXEL_KEYS,
}
"""The keys that change the function from an observation to Q."""
LAYER_KEYS = NETWORK_KEYS - {
    *SCALING_KEYS,
    *("clip", "network", "ignore", "head", "output", "value_output", "layout"),
}
"""Those that describe bare weights' layers, which a module would replace."""

_DEEPMIND_WRAPPERS = {"serve": "sb3", "reward_clip": "sign", "life_loss_terminal": True}
ATARI_ASSUMPTIONS: dict[str, dict[str, Any]] = {
    "standard": {},
    "cleanrl": {"pixels": "cleanrl", **_DEEPMIND_WRAPPERS},
    "sb3": {"pixels": "sb3", **_DEEPMIND_WRAPPERS},
    "tianshou": {"pixels": "tianshou", "scaling": "none", **_DEEPMIND_WRAPPERS}
    | {"serve": "tianshou"},
    "dopamine": {"pixels": "dopamine", "reward_clip": True},
}
"""How each library's Atari scripts differ from standard. Elsewhere only `scaling` does."""


def assumption(name: str | None) -> Reading:
    if name is not None and name not in ATARI_ASSUMPTIONS:
        raise BadInput(f"--assume {name} is unknown. Use one of {', '.join(ATARI_ASSUMPTIONS)}.")
    return Reading(**ATARI_ASSUMPTIONS[name or "standard"])


def specs_beside(path: Path) -> list[Path]:
    """Those that are there of `model.toml` and `model.pt.toml`, for `model.pt`."""
    names = {path.with_suffix(".toml"), path.with_name(f"{path.name}.toml")} - {path}
    return sorted(name for name in names if name.is_file())


def spec_beside(path: Path) -> Path | None:
    specs = specs_beside(path)
    if len(specs) > 1:
        raise BadInput(f"both {specs[0]} and {specs[1]} could be its spec. Keep one.")
    return specs[0] if specs else None


def read_spec(path: Path) -> Reading:
    return Reading.checked(read_settings(path), str(path))
