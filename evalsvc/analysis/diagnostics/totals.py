"""Running totals over a run's states, from which the cheap diagnostics follow."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import AnalysedEpisode


class Mean:
    """A mean of finite values that arrive in pieces."""

    def __init__(self) -> None:
        self.total = 0.0
        self.count = 0

    def add(self, values: NDArray[Any]) -> None:
        finite = values[np.isfinite(values)]
        self.total += float(finite.sum(dtype=np.float64))
        self.count += finite.size

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


class StateTotals:
    """Stalled stretches are left out of the means: one of them would swamp the rest."""

    def __init__(self, actions: int) -> None:
        self.best_action_counts = np.zeros(actions, np.int64)
        self.stalled_action_counts = np.zeros(actions, np.int64)
        self.action_gap = Mean()
        self.entropy = Mean()
        self.td_error = Mean()
        self.squared_return = Mean()
        self.reward_size = Mean()
        self.max_q = -math.inf
        self.max_reward = -math.inf
        self.min_reward = math.inf

    def add(self, analysed: AnalysedEpisode) -> None:
        episode, moving = analysed.episode, ~analysed.stalled
        self.best_action_counts += np.bincount(
            episode.allowed_preferences[moving].argmax(axis=1),
            minlength=len(self.best_action_counts),
        )
        np.add.at(self.stalled_action_counts, episode.actions[analysed.stalled], 1)
        self.action_gap.add(analysed.action_gap[moving])
        self.td_error.add(np.abs(analysed.td_error[moving]))
        self.squared_return.add(analysed.mc_return[analysed.in_gap] ** 2)
        self.reward_size.add(np.abs(episode.rewards[episode.rewards != 0]))
        self.max_q = float(np.fmax(self.max_q, episode.best_return.max()))
        if episode.policy is not None:
            policy = episode.policy[moving]
            self.entropy.add(-(policy * np.log(np.where(policy > 0, policy, 1))).sum(axis=1))
        self.max_reward = max(self.max_reward, float(episode.rewards.max()))
        self.min_reward = min(self.min_reward, float(episode.rewards.min()))

    @property
    def top_action_share(self) -> float | None:
        states = int(self.best_action_counts.sum())
        return int(self.best_action_counts.max()) / states if states else None
