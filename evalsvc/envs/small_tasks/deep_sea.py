"""A task that needs exploration."""

from typing import Any

import gymnasium as gym
import numpy as np

from evalsvc.spec.episode import Floats

MAPPING_SEED, MOVE_COST = 42, 0.01
MAX_SIZE = 1000


class DeepSea(gym.Env[Floats, int]):
    """Osband et al. (2020). Each step sinks a row and moves left, or right at a small cost.

    Only going right at every step pays, 0.99 in all. Which action goes right differs by cell,
    and is the same in every episode.
    """

    def __init__(self, size: int = 12) -> None:
        if not (isinstance(size, int) and 1 <= size <= MAX_SIZE):
            raise ValueError(f"size must be a whole number from 1 to {MAX_SIZE}, not {size!r:.40}")
        self.observation_space = gym.spaces.Box(0, 1, (size, size))
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(2)
        self._right = np.random.RandomState(MAPPING_SEED).binomial(1, 0.5, (size, size))
        self._size, self._row, self._column = size, 0, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        super().reset(seed=seed)
        self._row = self._column = 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        last, right = self._size - 1, action == self._right[self._row, self._column]
        reward = (self._column == last) - MOVE_COST / self._size if right else 0.0
        self._column = min(self._column + 1, last) if right else max(self._column - 1, 0)
        self._row += 1
        return self._observation(), reward, self._row > last, False, {}

    def _observation(self) -> Floats:
        grid = np.zeros((self._size, self._size), np.float32)
        grid[self._row : self._row + 1, self._column] = 1  # empty after the last row
        return grid
