"""What a reader finds in a file, before an environment is known."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from evalsvc.checkpoints.reading import Reading
from evalsvc.spec.agent import Described


@dataclass(frozen=True, slots=True)
class OnnxModel:
    proto: Any
    parameters: int
    takes_raw: bool
    """The graph takes pixels from 0 to 255."""
    own: bool
    """`evalsvc export` wrote it."""


@dataclass(frozen=True, slots=True)
class Doubt:
    """What a file leaves in doubt. No assumption answers it: a spec must state one of `keys`."""

    message: str
    keys: Sequence[str]
    choices: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True, slots=True)
class StatedPart:
    """What a file does with one key of a Dict observation."""

    shape: tuple[int, ...]
    encoder: dict[str, Any]
    """The arrays of its convolutions, if it has any."""
    scaling: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Contents:
    format: str
    body: Described | OnnxModel | dict[str, Any]
    """A dict holds bare weights, at any depth."""
    describes_itself: bool = False
    stated: Reading = field(default_factory=Reading)
    stated_on_atari: Reading = field(default_factory=Reading)
    """What follows from the format once the game turns out to be an Atari game."""
    stated_off_atari: Reading = field(default_factory=Reading)
    doubts: tuple[Doubt, ...] = ()
    doubts_on_atari: tuple[Doubt, ...] = ()
    wrapper_skips_frames: bool = False
    """It was trained under a wrapper that skips frames, on top of those that the env id skips."""
    bounds: tuple[float, float] | None = None
    """Where all the entries of its observations had the same finite bounds."""
    parts: dict[str, StatedPart] | None = None
    """By key, in the order in which its network takes them."""
    lists_only_visited: bool = False
    """It is a Q-table that may leave out states, whose Q is then 0."""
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
