"""A robot in one aisle fetches ordered items, and brings each to the desk at the aisle's start."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LEFT, RIGHT, PICK, DROP, WAIT = range(5)
Observation = dict[str, Any]


class Warehouse(gym.Env[Observation, int]):
    """Each delivery pays 1. A shift is a success if at most two orders are left waiting.

    `demand` is the chance of a new order at each step.
    """

    def __init__(self, shelves: int = 3, demand: float = 0.1) -> None:
        self.shelves, self.demand = shelves, demand
        self.action_space = spaces.Discrete(5)
        self.observation_space = spaces.Dict(
            robot=spaces.Dict(place=spaces.Discrete(shelves + 1), loaded=spaces.Discrete(2)),
            orders=spaces.Box(0, 1000, (shelves,), np.int64),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        self.place = self.loaded = 0
        self.orders = np.zeros(self.shelves, np.int64)
        self.orders[self.np_random.integers(self.shelves)] = 1
        return self._observation(), self._info()

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not self.action_masks()[action]:
            raise ValueError(f"The robot cannot {self.get_action_meanings()[action]} here.")
        self.place += int(action == RIGHT) - int(action == LEFT)
        self.loaded += int(action == PICK) - int(action == DROP)
        if action == PICK:
            self.orders[self.place - 1] -= 1
        if self.np_random.random() < self.demand:
            self.orders[self.np_random.integers(self.shelves)] += 1
        return self._observation(), float(action == DROP), False, False, self._info()

    def action_masks(self) -> list[bool]:
        at_desk = self.place == 0
        can_pick = not (at_desk or self.loaded) and self.orders[self.place - 1] > 0
        return [not at_desk, self.place < self.shelves, can_pick, at_desk and self.loaded > 0, True]

    def get_action_meanings(self) -> list[str]:
        return ["LEFT", "RIGHT", "PICK", "DROP", "WAIT"]

    def _observation(self) -> Observation:
        return {"robot": {"place": self.place, "loaded": self.loaded}, "orders": self.orders.copy()}

    def _info(self) -> dict[str, Any]:
        backlog = int(self.orders.sum())
        return {"backlog": backlog, "is_success": backlog <= 2}
