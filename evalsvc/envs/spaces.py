"""Gymnasium's spaces as one array. Dict, Tuple and MultiDiscrete are packed into a vector."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evalsvc.spec.network import Keys, Observation, Part
from evalsvc.system.errors import BadInput

MASK_KEYS = ("action_mask", "action_masks", "mask")
"""Under which a Dict observation may hold its mask."""
MOST_NAMED_ENTRIES = 12


def observation_of(space: Space[Any]) -> Observation:
    """Unscaled."""
    if isinstance(space, spaces.Discrete):
        return Observation(shape=(), dtype="int64", one_hot=int(space.n), first=int(space.start))
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        dtype: Any = "uint8" if space.dtype == np.uint8 else "float32"
        return Observation(shape=space.shape, dtype=dtype)
    parts, width = [], 0
    for keys, leaf in _leaves(space):
        seen: dict[str, Any] = {"seen": Observation(shape=leaf.shape or (), dtype="float32")}
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
            seen |= {"choices": np.ravel(sizes).tolist(), "firsts": np.ravel(leaf.start).tolist()}
        elif isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3:
            seen["is_image"] = bool(not leaf.low.any() and (leaf.high == 255).all())
        parts.append(Part(keys=keys, column=width, **seen))
        width = parts[-1].columns.stop
    if not parts:
        raise BadInput(f"{space} holds nothing to observe. Give the environment an observation.")
    return Observation(shape=(width,), dtype="float32", parts=tuple(parts))


def reader(observation: Observation) -> Callable[[Any], NDArray[Any]]:
    """From what the environment gives to the one array. A misfit raises `ValueError`."""
    dtype, shape, count, first = (
        np.dtype(observation.dtype),
        observation.shape,
        observation.one_hot,
        observation.first,
    )
    layout = [(part, part.columns, part.seen.shape) for part in observation.parts]

    def whole(value: Any) -> NDArray[Any]:
        array = np.array(value, dtype, order="C")  # Environments may share one buffer.
        if array.shape != shape:
            raise ValueError(f"its observation has shape {list(array.shape)}, not {list(shape)}")
        if count and not first <= array.item() < first + count:
            raise ValueError(f"its observation is {array}, outside its space")
        return array

    def packed(value: Any) -> NDArray[Any]:
        vector = np.zeros(shape, dtype)
        for part, columns, own_shape in layout:
            leaf = value
            for key in part.keys:
                leaf = leaf[key]
            leaf = np.asarray(leaf)
            if leaf.shape != own_shape and not leaf.size == math.prod(own_shape) == 1:
                found = f"{list(leaf.shape)}, not {list(own_shape)}"
                raise ValueError(f"its observation's {part.name} has shape {found}")
            vector[columns] = _codes(part, leaf) if part.choices else leaf.ravel()
        return vector

    return packed if layout else whole


def features(observation: Observation) -> dict[str, slice] | None:
    """Of a packed one, by name: each entry of a small part, and each large part as a whole."""
    found: dict[str, slice] = {}
    for part in observation.parts:
        start, stop = part.columns.start, part.columns.stop
        if 1 < stop - start <= MOST_NAMED_ENTRIES:
            found |= {f"{part.name}[{at - start}]": slice(at, at + 1) for at in range(start, stop)}
        else:
            found[part.name + " (mean)" * (stop - start > 1)] = part.columns
    return found or None


def mask_part(observation: Observation, actions: int) -> Part | None:
    named = (part for part in observation.parts if part.keys[-1:] and part.keys[-1] in MASK_KEYS)
    return next((part for part in named if part.seen.shape == (actions,)), None)


def _codes(part: Part, leaf: NDArray[Any]) -> list[Any]:
    codes = [x - first for x, first in zip(leaf.ravel().tolist(), part.firsts, strict=True)]
    if not all(0 <= code < count for code, count in zip(codes, part.choices, strict=True)):
        raise ValueError(f"its observation's {part.name} is {leaf}, outside its space")
    return codes


def _leaves(space: Space[Any], keys: Keys = ()) -> Iterator[tuple[Keys, Space[Any]]]:
    """In the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, one in inner:
            yield from _leaves(one, (*keys, key))
    elif isinstance(
        space, spaces.Box | spaces.MultiBinary | spaces.Discrete | spaces.MultiDiscrete
    ):
        yield keys, space
    else:
        raise BadInput(
            f"Observations of {space!s:.200} have no fixed size. Wrap the environment as in "
            "training, and name it with --env-factory MODULE:FACTORY."
        )


def dtypes_of(space: Space[Any]) -> dict[Keys, str]:
    return {keys: str(leaf.dtype) for keys, leaf in _leaves(space)}


def as_given(observation: Observation, array: NDArray[Any], dtypes: Mapping[Keys, str] = {}) -> Any:
    """What `reader` made the array of. Dicts and tuples are nested again, and codes are whole."""

    def nested(parts: list[Part], depth: int) -> Any:
        if len((part := parts[0]).keys) == depth:
            values = array[part.columns]
            values = values.astype(np.int64) + part.firsts if part.choices else values
            return values.astype(dtypes.get(part.keys, values.dtype)).reshape(part.seen.shape)[()]
        keys = dict.fromkeys(part.keys[depth] for part in parts)
        inner = {k: nested([p for p in parts if p.keys[depth] == k], depth + 1) for k in keys}
        return tuple(inner.values()) if [*inner] == [*range(len(inner))] else inner

    if observation.parts:
        return nested([*observation.parts], 0)
    return int(array) if observation.one_hot else array.astype(dtypes.get((), array.dtype))
