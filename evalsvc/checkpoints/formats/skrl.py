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
    return "q_network" in tree and "running_variance" in _scaler(tree)


def read_skrl(tree: dict[str, Any]) -> Contents:
    scaler = _scaler(tree)
    stated = {
        "offset": scaler["running_mean"].tolist(),
        "divisor": (np.sqrt(scaler["running_variance"]) + _EPSILON).tolist(),
        "clip": _CLIP,
    }
    return Contents(
        format="skrl", body=tree["q_network"], stated=Reading.checked(stated, "its scaler")
    )


def _scaler(tree: dict[str, Any]) -> dict[str, Any]:
    return next((tree[key] for key in _SCALERS if isinstance(tree.get(key), dict)), {})
