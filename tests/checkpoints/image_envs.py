"""In a module of their own, since each child process imports the one that holds them."""

import gymnasium as gym
import numpy as np


class Grid(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (3, 3, 2), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, later=10):
        self.later = later

    def reset(self, **_):
        return np.zeros((3, 3, 2), np.uint8), {}

    def step(self, action):
        return np.full((3, 3, 2), self.later, np.uint8), 0.0, False, False, {}


class Picture(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (40, 44, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)
