"""Agents whose behaviour and values are known by construction."""

import numpy as np

from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Head, Layer, Network, Observation
from tests.support import random_weights, small_network

BALANCE = np.array([0.1, 0.5, 10, 2])
"""Pushing right when this, times the observation, is positive keeps CartPole up for ever."""


def balancer(value=99.0, *, sign=1, dead_units=0, direction=BALANCE):
    """Q is `value`, moved by a hundredth of the lean. With gamma 0.99 the true value is near 99."""
    lean = np.array([[-1, 1], [1, -1]]) * 0.01 * sign
    return _cartpole(Head(), direction, lean, [value, value], dead_units)


def categorical_balancer(v_max):
    """A bell around 99, which a short support piles on its last atom."""
    support = np.linspace(0, v_max, 21)
    logits = -(((support - 99) / 10) ** 2)
    lean = np.kron([[-1, 1], [1, -1]], np.linspace(0, 0.1, 21)[:, None])
    head = Head(kind="categorical", support=support.tolist())
    return _cartpole(head, BALANCE, lean, np.tile(logits - logits.max(), 2), 0)


def _cartpole(head, direction, lean, bias, dead_units):
    network = Network(
        observation=Observation(shape=(4,), dtype="float32"),
        actions=2,
        torso=(Layer(units=2 + dead_units, activation="relu"),),
        q_stream=(Layer(units=len(bias), activation="none"),),
        head=head,
    )
    arrays = {
        "torso.0.weight": np.vstack([direction, -direction, np.ones((dead_units, 4))]),
        "torso.0.bias": [0, 0, *[-1000] * dead_units],
        "q_stream.0.weight": np.pad(lean, ((0, 0), (0, dead_units))),
        "q_stream.0.bias": bias,
    }
    return Weights(network, {name: np.array(array, np.float32) for name, array in arrays.items()})


def holding(action, env):
    """Always prefers `action`, by a Q of 0.1."""
    weights = random_weights(small_network(env))
    weights.arrays["q_stream.0.weight"][:] = 0
    weights.arrays["q_stream.0.bias"][:] = np.eye(weights.network.actions)[action] / 10
    return weights
