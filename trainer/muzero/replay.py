"""Each game's recent states in order, from which unrolled stretches are drawn."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from evalsvc.spec.episode import Flags, Floats
from evalsvc.spec.network import Observation
from evalsvc.spec.signature import Arrays

Slots = NDArray[np.intp]
UNKNOWN, PLAYED, TERMINAL = range(3)
"""What followed a state. It is unknown for a game's newest state, and at a time limit."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stretches:
    """B stretches of K actions, and so of K + 1 states."""

    states: Slots  # [B, K + 1]; past the end, the last state again
    actions: NDArray[np.int64]  # [B, K]
    rewards: Floats  # [B, K]
    returns: Floats  # [B, K + 1], the discounted sum of up to n rewards
    bootstraps: Slots  # [B, K + 1], the state whose value completes that sum
    discounts: Floats  # [B, K + 1], of that value; 0 at a terminal state
    played: Flags  # [B, K + 1], the state has a policy to learn
    real: Flags  # [B, K + 1], the state has an observation
    known: Flags  # [B, K + 1], the state is real or lies past a terminal one


class GameReplay:
    """One ring for each game. An episode's last state has a slot too."""

    def __init__(self, size: int, games: int, observation: Observation, actions: int) -> None:
        self._ring = size // games
        slots = self._ring * games
        self.newest = np.arange(games) * self._ring
        self.columns: Arrays = {
            "observation": np.zeros((slots, *observation.shape), observation.dtype),
            "mask": np.ones((slots, actions), np.bool_),
            "outcome": np.full(slots, UNKNOWN, np.int8),
            "action": np.zeros(slots, np.int64),
            "reward": np.zeros(slots, np.float32),
            "policy": np.zeros((slots, actions), np.float32),
            "value": np.zeros(slots, np.float32),
        }

    def describe(self, game: int, **values: Any) -> None:
        """Sets columns of a game's newest state."""
        for name, value in values.items():
            self.columns[name][self.newest[game]] = value

    def move_on(self, game: int) -> None:
        self.newest[game] = self._after(self.newest[game], 1)
        self.describe(game, outcome=UNKNOWN)

    def played(self) -> Slots:
        return np.flatnonzero(self.columns["outcome"] == PLAYED)

    def stretches(
        self, starts: Slots, unroll: int, n_step: int, gamma: float, rng: np.random.Generator
    ) -> Stretches:
        """None crosses an episode's end. Past a terminal state, random actions pay nothing."""
        columns, steps = self.columns, np.arange(unroll + n_step + 1)
        window = self._after(starts[:, None], steps)
        length = (columns["outcome"][window[:, :-1]] == PLAYED).cumprod(axis=1).sum(axis=1)[:, None]
        ended = columns["outcome"][self._after(starts[:, None], length)] == TERMINAL
        rewards = columns["reward"][window] * (steps < length)
        ahead = steps[: unroll + 1]
        reach = np.minimum(ahead + n_step, length)
        sums = np.lib.stride_tricks.sliding_window_view(rewards[:, :-1], n_step, axis=1)
        discounts = gamma ** np.maximum(reach - ahead, 0) * ~(ended & (reach == length))
        random = rng.integers(columns["policy"].shape[1], size=(len(starts), unroll))
        return Stretches(
            states=self._after(starts[:, None], np.minimum(ahead, length)),
            actions=np.where(ahead[:-1] < length, columns["action"][window[:, :unroll]], random),
            rewards=rewards[:, :unroll],
            returns=(sums @ gamma ** np.arange(n_step)).astype(np.float32),
            bootstraps=self._after(starts[:, None], reach),
            discounts=discounts.astype(np.float32),
            played=ahead < length,
            real=ahead <= length,
            known=(ahead <= length) | ended,
        )

    def state(self) -> dict[str, Any]:
        arrays = self.columns | {"newest": self.newest}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def restore(self, state: dict[str, Any]) -> None:
        for name, array in (self.columns | {"newest": self.newest}).items():
            array[...] = state[name].numpy()

    def _after(self, slots: Any, steps: Any) -> Any:
        return slots - slots % self._ring + (slots + steps) % self._ring
