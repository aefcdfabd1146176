"""The shipped CartPole agent, faults to plant in it, and a game whose scores are known."""

from dataclasses import replace

import gymnasium as gym
import numpy as np

from evalsvc.evaluation.reading import read_agent
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Layer, Network, Observation
from evalsvc.spec.options import EvaluateOptions
from tests.support import ROOT, save_checkpoint

GOOD = ROOT / "examples" / "cartpole.pt"


def changed(path, change, source=GOOD):
    """A copy of a native checkpoint, after `change` has edited its arrays."""
    agent = read_agent(source, EvaluateOptions())
    arrays = {name: array.copy() for name, array in agent.body.arrays.items()}
    change(arrays)
    return save_checkpoint(path, replace(agent.body, arrays=arrays), agent.play.env)


def swap_actions(arrays):
    for name in ("q_stream.1.weight", "q_stream.1.bias"):
        arrays[name] = arrays[name][::-1].copy()


def divide_again(arrays):
    arrays["torso.0.weight"] /= 255


def shift_values(arrays):
    """Another model, with the same policy."""
    arrays["value_stream.1.bias"] += 1


class Payout(gym.Env):
    """One step. Action 0 pays about 100; action 1 as much, but nothing one time in five."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        pay, collapsed = self.np_random.normal(100, 5), self.np_random.random() < 0.2
        return np.ones(1, np.float32), 0.0 if action and collapsed else pay, True, False, {}


def always(path, action, strength=1.0):
    """An agent for `Payout`."""
    network = Network(
        observation=Observation(shape=(1,), dtype="float32"),
        actions=2,
        torso=(),
        q_stream=(Layer(units=2, activation="none"),),
    )
    arrays = {
        "q_stream.0.weight": np.zeros((2, 1), np.float32),
        "q_stream.0.bias": np.eye(2, dtype=np.float32)[action] * np.float32(strength),
    }
    return save_checkpoint(path, Weights(network, arrays), env="payout")
