"""One played episode, and the per-state columns that the store keeps of it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.signature import Arrays, only_allowed

EndReason = Literal["terminated", "truncated"]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]
RECORDED_OUTPUTS = ("q", "policy", "value", "raw_advantage", "intrinsic_q", "intrinsic_reward")
"""The outputs that an episode keeps for every step, if its policy gives them."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    """T steps of play by an agent with A actions and, if distributional, N atoms."""

    seed: int
    end_reason: EndReason
    trace_sha256: str
    """Over every observation acted on, the actions, the rewards and the ending."""
    actions: NDArray[np.int32]  # [T], as executed
    rewards: Doubles  # [T], raw
    life_lost: Flags  # [T], this step cost a life
    repeated: Flags  # [T], this observation came earlier in the episode
    value: Floats  # [T], NaN for an agent that predicts none
    q: Floats | None = None  # [T, A]
    policy: Floats | None = None  # [T, A], probabilities; it has these or Q
    raw_advantage: Floats | None = None  # [T, A], for a scalar dueling head
    intrinsic_q: Floats | None = None  # [T, A], where Q is of the game's reward alone
    intrinsic_reward: Floats | None = None  # [T], for being in this state
    taken_distribution: Floats | None = None  # [T, N], the executed action's masses or quantiles
    distribution: Floats | None = None  # [T, A, N], on request
    mask: Flags | None = None  # [T, A], the allowed actions, where play was masked
    info: dict[str, float] = field(default_factory=dict)  # the last number of each key
    data_files: dict[str, str | None] = field(default_factory=dict)  # that the env read, hashed
    agent_files: dict[str, str | None] = field(default_factory=dict)  # that a function read

    @property
    def steps(self) -> int:
        return len(self.actions)

    @property
    def score(self) -> float:
        return float(self.rewards.sum())

    @property
    def predicted_return(self) -> Floats:
        return predicted_return(self.q, self.value, self.actions)

    @property
    def best_return(self) -> Floats:
        """[T]: the best allowed Q, or else V."""
        return self.value if self.q is None else np.asarray(self.allowed_preferences.max(axis=1))

    @property
    def preferences(self) -> Floats:
        """[T, A]: Q, or else the policy."""
        return np.asarray(self.policy if self.q is None else self.q)

    @property
    def allowed_preferences(self) -> Floats:
        return only_allowed(self.preferences, self.mask)


def predicted_return(q: Floats | None, value: Floats, actions: NDArray[np.int32]) -> Floats:
    """What the agent expected to follow each step, [T]: Q of the executed action, or else V."""
    return value if q is None else np.asarray(q[np.arange(len(actions)), actions])


@dataclass(frozen=True, slots=True, kw_only=True)
class SampledStates:
    """States from real play, evenly spaced along their episodes."""

    inputs: Arrays  # each [P, ...]; complete, but for noise
    seeds: NDArray[np.int64]  # [P]
    steps: NDArray[np.int64]  # [P]


@dataclass(frozen=True, slots=True, kw_only=True)
class AnalysedEpisode:
    """An episode with what analysis adds to each state. NaN is stored as null."""

    index: int
    episode: Episode
    mc_return: Doubles  # [T], discounted, in training's units
    stalled: Flags  # [T]
    in_gap: Flags  # [T], counts towards the overestimation gap
    action_gap: Floats  # [T], the best action's Q or probability less the second best's
    td_error: Doubles  # [T]
    return_summary: Floats | None = None  # [T, len(RETURN_SUMMARY)], of the executed action


RETURN_SUMMARY = ("return_std", "return_p05", "return_p50", "return_p95", "return_cvar25")
