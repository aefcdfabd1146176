"""Finds the online network's arrays among everything else that a training run saved."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evalsvc.checkpoints.limits import SAVE_ALONE
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.names import is_under, listed, words
from evalsvc.checkpoints.tree import Array, Name, Record
from evalsvc.system.errors import BadInput

_WRAPPERS = {"module", "_orig_mod"}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_TARGET = re.compile(r".*target.*|targ?|tgt|trg|old|lagged|next|ema|hat|prime")
_ONLINE = {"online", "local", "policy", "current", "main", "eval"}
_MAX_VISITS = 1_000_000
_MAX_NAME = 1000
_MAX_LEVELS = 10_000


@dataclass(slots=True)
class StateDict:
    """Arrays by dotted name, in the file's order."""

    arrays: dict[str, Array] = field(default_factory=dict)
    outside: dict[str, Array] = field(default_factory=dict)
    """Arrays saved beside the network, not in it."""
    modules: dict[str, Record | None] = field(default_factory=dict)
    """Submodules that the file lists; with their settings where it pickled them whole."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Text, flags and numbers saved beside the arrays; a class or a function by its name."""
    prefix: str = ""
    """Of the network that was chosen among several."""
    ordered: bool = True
    """False where the keys were sorted, which loses the order of declaration."""


def flatten(tree: dict[str, Any]) -> StateDict:
    """Every array in `tree`, but for optimizers'."""
    state, visits = StateDict(), 0
    pending: list[tuple[str, Any, bool]] = [("", tree, False)]
    while pending:
        name, node, in_network = pending.pop()
        # A list that holds one object many times over could be walked for ever.
        if visits > _MAX_VISITS or len(name) > _MAX_NAME:
            raise BadInput(f"it holds too many nested objects to search. {SAVE_ALONE}")
        if isinstance(node, np.ndarray):
            (state.arrays if in_network else state.outside)[name] = node
            continue
        if isinstance(node, list) and node and type(node[0]) is float:
            if all(type(item) is float for item in node[:_MAX_LEVELS]):  # perhaps a support
                state.outside[name] = np.array(node[:_MAX_LEVELS])
            visits += min(len(node), _MAX_LEVELS)
            continue
        children = dict(enumerate(node)) if isinstance(node, list) else node
        if "param_groups" in children:
            continue
        if isinstance(node, dict):
            visits += len(node)
            state.settings |= {
                join(name, key): value.name if isinstance(value, Name) else value
                for key, value in node.items()
                if isinstance(value, str | int | float | Name)
            }
        if is_module := all(isinstance(children.get(part), dict) for part in _MODULE_PARTS):
            state.modules[name] = node
            loose = {key: value for key, value in node.items() if isinstance(value, np.ndarray)}
            pending += [(join(name, key), value, False) for key, value in loose.items()]
            children = node["_parameters"] | node["_buffers"] | node["_modules"]
        visits += len(children) + len(getattr(node, "modules", ()))
        for module in getattr(node, "modules", ()):
            state.modules.setdefault(join(name, module), None)
        holds_layers = is_module or any(is_weight(str(key), children[key]) for key in children)
        if holds_layers and not is_module and len(node) > 2 and list(node) == sorted(node):
            state.ordered = False
        pending += [
            (join(name, str(key)), child, holds_layers)
            for key, child in reversed(children.items())
            if isinstance(child, dict | list | np.ndarray)
        ]
    return state


def join(prefix: str, key: str) -> str:
    """A dotted name without the parts that DataParallel and torch.compile add."""
    parts = f"{prefix}.{key[:_MAX_NAME]}".split(".")
    return ".".join(part for part in parts if part and part not in _WRAPPERS)


def is_weight(key: str, value: Any) -> bool:
    is_matrix = isinstance(value, np.ndarray) and value.ndim > 1
    return is_matrix and bool(words(key.rpartition(".")[2][:_MAX_NAME]) & {"weight", "w"})


def online_state(tree: dict[str, Any], reading: Reading) -> StateDict:
    state = flatten(tree)
    if not state.arrays:
        raise BadInput(_no_network(tree, state))
    for prefix in (reading.network or "", *(reading.ignore or ())):
        names = (*state.arrays, *state.outside, *state.modules)
        if not any(is_under(name, join("", prefix)) for name in names):
            raise BadInput(f"it has no weights under {prefix!r}, only {listed([*state.arrays])}.")
    for prefix in reading.ignore or ():
        state.arrays = _without(state.arrays, prefix)
        state.outside = _without(state.outside, prefix)
    chosen = reading.network
    if chosen is None:
        state.arrays = _without_targets(state.arrays)
        chosen = _one_copy(state.arrays)
    state.prefix, others = join("", chosen), _without(state.arrays, chosen)
    state.arrays = {name: array for name, array in state.arrays.items() if name not in others}
    # What belongs to another network's layers says nothing of this one.
    split = (name.rpartition(".") for name in others)
    layers = {owner for owner, _, key in split if words(key) & {"bias", "b"}}
    state.outside |= {
        name: array
        for name, array in others.items()
        if not is_weight(name, array) and name.rpartition(".")[0] not in layers
    }
    return state


def _without(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    prefix = join("", prefix)
    return {name: array for name, array in arrays.items() if not is_under(name, prefix)}


def _without_targets(arrays: dict[str, Array]) -> dict[str, Array]:
    """Drops what is named as a target network's, if the rest has the same shapes."""
    common = set.intersection(*map(words, arrays)) if arrays else set()
    # By its owner's name only: `tau_hat` belongs to no target network.
    rest = {k: array for k, array in arrays.items() if not is_target(k.rpartition(".")[0], common)}
    shapes = {array.shape for array in rest.values()}
    is_copy = all(array.shape in shapes for array in arrays.values())
    # One layer called `next` or `prime` is a part of the network, not a copy of it.
    kept, whole = (sum(is_weight(*item) for item in part.items()) for part in (rest, arrays))
    return rest if is_copy and (whole - kept != 1 or kept == 1) else arrays


def _one_copy(arrays: dict[str, Array]) -> str:
    """The prefix of the copy to use, where all the weights are copies of one network."""
    weights = {name: array for name, array in arrays.items() if is_weight(name, array)}
    for depth in range(1, min((name.count(".") for name in weights), default=0)):
        copies: dict[str, dict[str, Array]] = defaultdict(dict)
        for name, array in weights.items():
            *prefix, rest = name.split(".", depth)
            copies[".".join(prefix)][rest] = array
        layouts = {tuple((k, a.shape) for k, a in copy.items()) for copy in copies.values()}
        if len(copies) > 1 and len(layouts) == 1:
            return online_copy([*copies])
    return ""


def online_copy(prefixes: list[str]) -> str:
    online = [prefix for prefix in prefixes if words(prefix) & _ONLINE] or prefixes
    if len(online) > 1:
        raise Undecided(
            f"it holds {len(prefixes)} copies of a network: {listed(prefixes)}. "
            f'Name the online one in a spec: network = "{min(online, key=len)}".',
            either("network", *prefixes),
        )
    return online[0]


def is_target(name: str, ignoring: Collection[str] = ()) -> bool:
    return any(_TARGET.fullmatch(word) for word in words(name) if word not in ignoring)


def _no_network(tree: dict[str, Any], state: StateDict) -> str:
    seen = {word for name in [*tree, *state.outside][:1000] for word in words(name)}
    if seen & {"observations", "obs", "states", "state"} and seen & {"rewards", "reward", "rew"}:
        return "it is a replay buffer, with no network in it. Give the model saved beside it."
    return f"it holds no network weights, only {listed([*tree]) or 'an empty dict'}. {SAVE_ALONE}"
