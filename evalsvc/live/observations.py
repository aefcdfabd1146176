"""The user's own observations, however they are held, as a checked batch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.spaces import as_given, reader
from evalsvc.spec.network import Observation
from evalsvc.spec.signature import Port
from evalsvc.system.errors import BadInput

Batch = tuple[NDArray[Any], bool]
"""The rows, and whether just one was given, with no batch axis."""


def observation_batch(given: Any, space: Observation) -> Batch:
    """A batch of Dicts is a list of dicts, or one dict with a batch under each key."""
    if space.parts:
        return _packed(_plain(given), space)
    array, single = batch_of("observation", given, Port(space.shape, space.dtype))
    last = space.first + (space.one_hot or 0) - 1
    if space.one_hot and not space.first <= array.min() <= array.max() <= last:
        raise BadInput(f"A state of this environment is a number from {space.first} to {last}.")
    return array, single


def batch_of(name: str, value: Any, port: Port) -> Batch:
    try:
        given = np.asarray(_plain(value))
    except ValueError:
        raise BadInput(f"The rows of {name} differ in shape. Each is {list(port.shape)}.") from None
    if given.dtype.kind not in "biuf":
        raise BadInput(f"{name} must hold numbers, and it is {value!r:.80}.")
    if port.shape == (1,) and name != "observation":
        given = given.reshape(-1, 1)
    single = given.shape == port.shape
    if not (single or (given.shape[1:] == port.shape and given.size)):
        raise BadInput(
            f"{name} has shape {list(given.shape)}. Give one of shape {list(port.shape)}, as the "
            "environment gives it, or a batch of them."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(port.dtype)
    if not (np.isfinite(array).all() if array.dtype.kind == "f" else np.array_equal(array, given)):
        raise BadInput(
            f"{name} has values that are no finite {port.dtype}. Give it as the environment "
            "does: the model scales it by itself."
        )
    return array[None] if single else array, single


def rows_of(columns: Any) -> list[Any]:
    """A dict of equally long columns, at any depth, as a list of dicts."""
    if not isinstance(columns, Mapping):
        return list(columns)
    rows = zip(*map(rows_of, columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _packed(given: Any, space: Observation) -> Batch:
    read, like = reader(space), as_given(space, np.zeros(space.shape, space.dtype))

    def pack(one: Any) -> NDArray[Any]:
        if isinstance(like, tuple) and len(one) != len(like):
            raise ValueError("another number of parts")
        vector = read(one)
        codes = [vector[part.columns] for part in space.parts if part.choices]
        if not np.isfinite(vector).all() or any((code % 1).any() for code in codes):
            raise ValueError("a value outside its space")
        return vector

    with suppress(LookupError, TypeError, ValueError):
        return pack(given)[None], True
    with suppress(LookupError, TypeError, ValueError):
        return np.stack([pack(one) for one in rows_of(given)]), False
    raise BadInput(
        f"{given!r:.120} is no observation of this environment. Give one like {like!r:.200}, "
        "with each value inside its space, or a list of them."
    )


def _plain(value: Any) -> Any:
    """Out of torch tensors, and of frames' columns that hold an array in each cell."""
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    if holds_objects or (isinstance(value, Sequence) and not isinstance(value, str | bytes)):
        return [_plain(one) for one in value]
    return value
