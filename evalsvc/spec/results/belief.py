"""What an agent believed, as read back from the store: along an episode, and in one state."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from evalsvc.spec.base import Frozen, added
from evalsvc.spec.episode import Doubles, Flags, Floats, predicted_return
from evalsvc.spec.signature import only_allowed

Image = NDArray[np.uint8]
"""[height, width, RGB]."""
Moment = Literal["action-gap", "overestimate", "life-lost", "surprise"]
MOMENTS: dict[Moment, str] = {
    "action-gap": "largest action gap",
    "overestimate": "largest overestimate",
    "life-lost": "just before the life count drops",
    "surprise": "largest TD error",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """One episode's T rows of the `states` table. NaN stands for null."""

    episode: int
    action: NDArray[np.int32]
    reward: Doubles
    value: Floats
    q: Floats | None  # [T, A]
    advantage: Floats | None  # [T, A]
    policy: Floats | None = None  # [T, A]
    raw_advantage: Floats | None  # [T, A]
    distribution: Floats | None = None  # [T, A, N]
    mask: Flags | None = None  # [T, A]
    mc_return: Doubles
    td_error: Doubles
    action_gap: Floats
    life_lost: Flags
    stalled: Flags
    in_gap: Flags

    @property
    def steps(self) -> int:
        return len(self.action)

    @property
    def predicted_return(self) -> Floats:
        return predicted_return(self.q, self.value, self.action)

    @property
    def preferences(self) -> Floats:
        """[T, A]: Q, or else the policy."""
        return np.asarray(self.policy if self.q is None else self.q)

    @property
    def greedy_actions(self) -> NDArray[np.intp]:
        return np.asarray(only_allowed(self.preferences, self.mask).argmax(axis=1))


@dataclass(frozen=True, slots=True)
class Scene:
    """A state made again: what a person sees, if the game can draw, and what the agent saw."""

    frame: Image | None
    observation: NDArray[Any]
    features: dict[str, slice] | None = None
    """Of a packed observation: the columns that each row of a figure stands for."""


@dataclass(frozen=True, slots=True)
class Saliency:
    """How far V, and the greedy action's centred A, move when part of the input is hidden.

    Each is [height, width] for an image and [features] for a vector.
    """

    value: Doubles
    advantage: Doubles
    of_policy: bool = False
    """There is no Q, so `advantage` is how far the likeliest action's probability moves."""


class ReturnDistributions(Frozen):
    kind: Literal["categorical", "quantile"]
    levels: tuple[float, ...] = Field(description="The support, or each quantile's tau")
    values: tuple[tuple[float, ...], ...] = Field(description="Masses or quantiles, by action")
    cvar_alpha: float
    cvar: tuple[float, ...] = Field(
        description="Mean of the worst cvar_alpha of returns, by action"
    )


class Belief(Frozen):
    """The numbers that the figure of one state shows."""

    run_id: str
    episode: int
    step: int
    chosen_as: str | None = Field(description="Why this state was picked, if it was not named")
    action_names: tuple[str, ...]
    action: int = Field(description="The one executed")
    greedy_action: int
    reward: float
    mc_return: float | None
    value: float | None
    value_derived: bool
    raw_advantage: tuple[float, ...] | None
    advantage: tuple[float, ...] | None
    q: tuple[float, ...] | None
    policy: tuple[float, ...] | None = added(None, "The probability of each action")
    mask: tuple[bool, ...] | None = added(None, "Whether each action was allowed")
    rebuild_error: float | None = Field(description="Largest |V + A - Q|")
    observation: tuple[float, ...] | None = Field(description="Null for images")
    distributions: ReturnDistributions | None
