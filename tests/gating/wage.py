"""A game in a module of its own, since every worker imports the module of its game."""

import gymnasium as gym
import numpy as np


class Wage(gym.Env):
    """One step. Action 0 pays twice what action 1 does, at a rate that a file may multiply."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, rate=5.0, file=None):
        self.rate = rate * (float(file.read_text()) if file else 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        pay = self.rate * (2 - action) + self.np_random.random()
        return np.ones(1, np.float32), pay, True, False, {}
