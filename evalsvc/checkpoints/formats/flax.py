"""Reads Flax's parameters, from msgpack or a pickle, and lays them out as torch does."""

from dataclasses import replace
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats.dicts import read_dict
from evalsvc.checkpoints.formats.rebuild import BFLOAT16, from_bytes
from evalsvc.checkpoints.limits import (
    MAX_ARCHIVE_ENTRIES,
    MAX_NESTING,
    MAX_PICKLE_STEPS,
    SAVE_ALONE,
)
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.names import words
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

_ARRAY, _SCALAR = 1, 3
"""Flax's msgpack extension types."""
_OPTIMIZERS = {"opt", "optimizer", "optim"}


def read_msgpack(data: bytes) -> Any:
    import msgpack

    objects = 0

    def extension(code: int, packed: bytes) -> Any:
        if code not in (_ARRAY, _SCALAR):
            return None
        shape, kind, values = msgpack.unpackb(packed)
        array = from_bytes(values, np.dtype(BFLOAT16 if kind == "bfloat16" else kind))
        return array.reshape(shape) if code == _ARRAY else array.item()

    def counted(container: Any) -> Any:
        nonlocal objects
        if (objects := objects + len(container) + 1) > MAX_PICKLE_STEPS:
            raise BadInput(f"it holds too many objects. {SAVE_ALONE}")
        return container

    limits = dict.fromkeys(("max_array_len", "max_map_len"), MAX_ARCHIVE_ENTRIES)
    hooks = {"ext_hook": extension, "list_hook": counted, "object_hook": counted}
    return msgpack.unpackb(data, strict_map_key=False, **hooks, **limits)


def read_flax(tree: dict[str, Any]) -> Contents:
    contents = read_dict(_Converter().convert(tree), "flax")
    return replace(contents, stated=contents.stated.under(Reading(flatten="hwc")))


def torch_layout(kernel: Array) -> Array:
    """[inputs, outputs] as [outputs, inputs], and [H, W, inputs, outputs] likewise."""
    return kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T


class _Converter:
    def __init__(self) -> None:
        self._visits = 0

    def convert(self, tree: dict[Any, Any], depth: int = 0) -> dict[str, Any]:
        self._visits += len(tree)
        if depth > MAX_NESTING or self._visits > MAX_PICKLE_STEPS:
            raise BadInput(f"it holds too many nested objects to search. {SAVE_ALONE}")
        converted: dict[str, Any] = {}
        for key, value in ((str(key), value) for key, value in tree.items()):
            if isinstance(value, dict):
                if not words(key) & _OPTIMIZERS:
                    converted[key] = self.convert(value, depth + 1)
            elif key in ("kernel", "embedding") and isinstance(value, np.ndarray):
                converted["weight"] = torch_layout(value) if key == "kernel" else value
            else:
                converted[key] = value
        if any(isinstance(x, dict) and x.keys() & {"weight", "scale"} for x in converted.values()):
            for name in [name for name, x in converted.items() if isinstance(x, dict)]:
                converted |= {f"{name}.{key}": x for key, x in converted.pop(name).items()}
            # Sorted, which says that the order of the layers is not known.
            return dict(sorted(converted.items()))
        return converted
