"""Reads torch's LSTM and GRU layers, and what R2D2 feeds them of the previous step."""

import re

import numpy as np

from evalsvc.checkpoints.reading import Reading, Undecided
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.network import GATES
from evalsvc.system.errors import BadInput

_KEYS = {"weight_ih": "weight", "bias_ih": "bias", "weight_hh": "weight_hh", "bias_hh": "bias_hh"}
_R2D2_EPS = 0.001


def cell_key(name: str) -> tuple[str, str] | None:
    """`lstm.weight_ih_l1` is the `weight` of a layer `lstm.l1`."""
    found = re.fullmatch(r"(?:(.*)\.)?((?:weight|bias)_[ih]h)(?:_(l[0-9]+))?(_reverse)?", name)
    if found and found[4]:
        raise BadInput(
            f"{found[1] or 'it'} is bidirectional, so it reads a whole window of observations at "
            "once. Stack those with --env-factory, and give the module with --model."
        )
    return found and (".".join(filter(None, (found[1], found[3]))), _KEYS[found[2]])


def take_cell(group: dict[str, Array]) -> dict[str, Array]:
    """Removes a cell's arrays from `group`, if it holds one."""
    if not ({"weight", "weight_hh"} <= group.keys() and cell_kind(group)):
        return {}
    return {key: group.pop(key) for key in _KEYS.values() if key in group}


def cell_kind(arrays: dict[str, Array]) -> str | None:
    shape = arrays["weight_hh"].shape if "weight_hh" in arrays else ()
    fitting = (cell for cell, gates in GATES.items() if shape == (gates * shape[-1], shape[-1]))
    return next(fitting, None) if len(shape) == 2 else None


def extra_inputs(actions: int) -> dict[int, list[list[str]]]:
    """By how many more inputs than features a cell has: what those may be, in order."""
    both = [["action", "reward"], ["reward", "action"]]
    return {1: [["reward"]], actions: [["action"]], actions + 1: both}


def with_previous(name: str, weight: Array, extra: int, actions: int, reading: Reading) -> Array:
    """Its columns as `Layer.takes_previous` orders them; zeros for what it does not take."""
    orders = extra_inputs(actions)[extra]
    if list(reading.previous or ()) not in orders or reading.value_rescaling is None:
        raise Undecided(
            f"{name} has {extra} more inputs than there are features, as for R2D2's previous "
            f"action and reward. In a spec, list them in order, such as previous = {orders[0]}. "
            f"Also set value_rescaling = {_R2D2_EPS} if it learned a rescaled Q, or 0 if not. If "
            "that is not its design, check --env.".replace("'", '"'),
            (
                ({} if reading.previous else {"previous": order})
                | ({"value_rescaling": eps} if reading.value_rescaling is None else {})
                for order in orders
                for eps in (_R2D2_EPS, 0)
            ),
        )
    start = weight.shape[1] - extra
    blocks = {"features": weight[:, :start]}
    blocks |= {"action": np.zeros((len(weight), actions)), "reward": np.zeros((len(weight), 1))}
    for part in reading.previous or ():
        blocks[part] = weight[:, start : (start := start + blocks[part].shape[1])]
    return np.hstack(list(blocks.values()), dtype=np.float32)
