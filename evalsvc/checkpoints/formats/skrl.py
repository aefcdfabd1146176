"""Reads the agents that skrl saves: networks, with the scaler that their observations went by."""

from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.reading import Reading

_SCALERS = ("observation_preprocessor", "state_preprocessor")
"""Before skrl 2 the second scaled observations."""
_EPSILON, _CLIP = 1e-8, 5.0
"""RunningStandardScaler's defaults, which it does not save."""


def is_skrl(tree: dict[str, Any]) -> bool:
    scaled = bool(_scaler(tree, *_SCALERS, "value_preprocessor"))
    has_critic = tree.keys() - {"optimizer"} == {"policy", "value"}
    network = tree.get("q_network", tree.get("policy"))
    is_flat = isinstance(network, dict) and all(isinstance(x, np.ndarray) for x in network.values())
    return is_flat and (scaled or has_critic)


def read_skrl(tree: dict[str, Any]) -> Contents:
    stated: dict[str, Any] = {}
    # A count of 1 has seen nothing: skrl 2 gives a scaler of states none if the env has none.
    scaler = _scaler(tree, *_SCALERS)
    if scaler and (_SCALERS[0] in tree or scaler.get("current_count") != 1):
        stated = {
            "offset": scaler["running_mean"].tolist(),
            "divisor": (np.sqrt(scaler["running_variance"]) + _EPSILON).tolist(),
            "clip": _CLIP,
        }
    if "q_network" not in tree:
        stated["head"] = "policy"
    body = tree.get("q_network") or _actor_critic(tree)
    return Contents(format="skrl", body=body, stated=Reading.checked(stated, "its scaler"))


def _actor_critic(tree: dict[str, Any]) -> dict[str, Any]:
    """With V in units of reward. A model that both roles share is saved under each."""
    policy, value = tree["policy"], dict(tree.get("value", {}))
    shared = value.keys() == policy.keys() and all(
        np.array_equal(value[k], policy[k]) for k in value
    )
    if not shared and all(_scaler(tree, key) for key in _SCALERS):  # its critic saw other inputs
        value = {}
    if value and (scaler := _scaler(tree, "value_preprocessor")):
        last = [name for name, x in value.items() if x.ndim == 2 and len(x) == 1][-1]
        bias, gain = last.removesuffix("weight") + "bias", np.sqrt(scaler["running_variance"])
        value |= {
            last: value[last] * gain,
            bias: value.get(bias, 0) * gain + scaler["running_mean"],
        }
    return value if shared else {"policy": policy, "value": value}


def _scaler(tree: dict[str, Any], *keys: str) -> dict[str, Any]:
    saved = (tree.get(key) for key in keys)
    return next((x for x in saved if isinstance(x, dict) and "running_variance" in x), {})
