"""What a reader finds in a file, before an environment is known."""

from dataclasses import dataclass, field
from typing import Any

from evalsvc.checkpoints.reading import Reading
from evalsvc.spec.agent import Weights


@dataclass(frozen=True, slots=True)
class OnnxModel:
    proto: Any
    parameters: int
    takes_raw: bool
    """The graph takes pixels from 0 to 255."""
    own: bool
    """`evalsvc export` wrote it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    format: str
    body: Weights | OnnxModel | dict[str, Any]
    """A dict holds bare weights, at any depth."""
    describes_itself: bool = False
    stated: Reading = field(default_factory=Reading)
    stated_on_atari: Reading = field(default_factory=Reading)
    """What follows from the format once the game turns out to be an Atari game."""
    needs_factory: str | None = None
    """What its environment was made with, if only the user's own factory can repeat that."""
    odd_activation: str | None = None
    """The class of an activation that it names and evalsvc lacks."""
    actions: int | None = None
    algorithm: str | None = None
    step: int | None = None
    seed: int | None = None


def count(value: Any) -> int | None:
    """`value` if it can be a step or a seed. These only label a run, so all else is unknown."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    whole = type(value) in (int, float) and 0 <= value < 2**63 and value == int(value)
    return int(value) if whole else None
