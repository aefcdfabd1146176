"""Small environments of a user's own, registered as they are imported."""

import copy
import ctypes
import os
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shop(gym.Env):
    """Five steps, each of which pays `price` times a draw. `prices` is a file, read at step 2."""

    observation_space, action_space = spaces.Box(0, 1, (4,), np.float32), spaces.Discrete(2)

    def __init__(self, price=1.0, chance=0.5, seeded=True, prices=None, Label=""):
        if price < 0:
            raise ValueError("a price cannot be negative")
        self.price, self.chance, self.seeded, self.prices = price, chance, seeded, prices

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.seeded else None)
        self.steps, self.day = 0, seed
        return self.np_random.random(4, np.float32), {"opening": 7}

    def step(self, action):
        self.steps += 1
        reward, over = self.price * self.np_random.random(), self.steps == 5
        if self.prices and self.steps == 2:
            reward += float(Path(f"{self.prices}.txt").read_text().split()[self.day])
        info = {"sold": np.int64(self.steps), "till": {"cash": reward}, "note": "text"}
        if over:
            info["is_success"] = self.np_random.random() < self.chance
        return self.np_random.random(4, np.float32), reward, over, False, info


class Slow(Shop):
    """Each one that is built adds a line to `log`. It remembers its resets, and pays by them."""

    def __init__(self, log, holds=None):
        super().__init__()
        time.sleep(0.3 if not Path(log).exists() else 0.01)
        with Path(log).open("a") as file:
            file.write("built\n")
        self.resets, self.lock = np.zeros(2), threading.Lock() if holds == "lock" else None
        self.count = self.resets[:1] if holds == "view" else self.resets
        self.bonus = lambda: self.count[0]

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus(), *rest


class Sampled(gym.Env):
    """Six draws from any space. A mask among them always allows something."""

    action_space = spaces.Discrete(3)

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        self.steps += 1
        return self._draw(), 1.0, self.steps == 6, False, {}

    def _draw(self):
        drawn = self.observation_space.sample()
        if isinstance(drawn, dict) and "action_mask" in drawn:
            drawn["action_mask"][self.steps % 3] = 1
        return drawn


class Ladder(gym.Env):
    """Rungs from 3 up. Action 6 climbs, and 7 would pay more but is never allowed."""

    action_space = spaces.Discrete(3, start=5)

    def __init__(self, rungs=3, fatal_episode=None):
        self.observation_space, self.fatal_episode = spaces.Discrete(rungs, start=3), fatal_episode

    def reset(self, *, seed=None, options=None):
        self.rung, Ladder.episodes = 3, getattr(Ladder, "episodes", 0) + 1
        return self.rung, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert action != 7
        if Ladder.episodes == self.fatal_episode:
            ctypes.string_at(0)
        self.rung += action == 6
        top = self.rung + 1 not in self.observation_space
        return self.rung, -1.0, top, False, {"action_mask": [not top, not top, 0]}


def faulty(fault):
    if fault == "hangs":
        time.sleep(1000)
    elif fault == "crashes":
        ctypes.string_at(0)
    os.write(1, b"simulator ready\n")
    return Shop()


gym.register("Shop-v1", entry_point=f"{__name__}:Shop")
gym.register("Ladder-v1", entry_point=f"{__name__}:Ladder", max_episode_steps=20)
