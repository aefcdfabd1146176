"""CartPole, with one fault of real environments each."""

import ctypes
import os
import random
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np

LIMIT, FAULTY_SEED, FAULTY_STEP = 40, 2, 3


class Altered(gym.Wrapper):
    """`alter` is given each transition as a list."""

    def __init__(self, alter):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=LIMIT))
        self._alter = alter

    def reset(self, *, seed=None, options=None):
        self.episode_seed, self.steps = seed, 0
        return self.env.reset(seed=seed)

    def step(self, action):
        transition = list(self.env.step(action))
        self._alter(self, transition)
        self.steps += 1
        return tuple(transition)


def once(fault):
    def alter(env, transition):
        if (env.episode_seed, env.steps) == (FAULTY_SEED, FAULTY_STEP):
            fault(transition)

    return Altered(alter)


def nan_reward():
    return once(lambda transition: transition.__setitem__(1, float("nan")))


def nan_observation():
    return once(lambda transition: transition[0].fill(np.nan))


def wrong_shape():
    return once(lambda transition: transition.__setitem__(0, np.zeros(5)))


def raises():
    return once(lambda _: 1 / 0)


def exits():
    return once(lambda _: sys.exit())


def exits_hard():
    return once(lambda _: os._exit(0))


def hangs():
    return once(lambda _: time.sleep(1000))


def crashes_beside_a_helper():
    def crash(_):
        subprocess.Popen(["sleep", "1000.5"], close_fds=False)
        ctypes.string_at(0)

    return once(crash)


def _noisy(env, transition):
    transition[1] = np.random.normal() + random.random()


def draws_globally():
    return Altered(_noisy)


def draws_globally_late():
    return Altered(
        lambda env, transition: transition[2] and env.steps > 8 and _noisy(env, transition)
    )


class SeedsGlobally(Altered):
    def __init__(self):
        super().__init__(_noisy)

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        random.seed(seed)
        return super().reset(seed=seed)


_simulator = gym.make("CartPole-v1", max_episode_steps=LIMIT)


def shares_a_simulator():
    return gym.Wrapper(_simulator)


class Huge(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (512, 512, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros((512, 512, 3), np.uint8), {}

    def step(self, action):
        self.steps += 1
        return np.full((512, 512, 3), 255 - self.steps, np.uint8), 1.0, self.steps == 30, False, {}


_generator = np.random.default_rng(0)


def draws_from_its_module():
    return Altered(lambda _, transition: transition.__setitem__(1, _generator.normal()))


class KeepsAGoalInItsClass(gym.Wrapper):
    """Every instance reads the goal of whichever was reset last, and only at the end."""

    goal = 0

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=7))

    def reset(self, *, seed=None, options=None):
        KeepsAGoalInItsClass.goal = seed
        return self.env.reset(seed=seed)

    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(self.goal * truncated), terminated, truncated, info


_BUFFER = np.zeros(4, np.float32)


def shares_a_buffer():
    def into_buffer(observation):
        _BUFFER[:] = observation
        return _BUFFER

    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), into_buffer, None)
