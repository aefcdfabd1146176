"""Turns what a pickle describes into plain values: tensors become numpy arrays."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from evalsvc.checkpoints.formats.unpickle import Call, as_dict, as_key
from evalsvc.checkpoints.limits import MAX_NESTING, MAX_PICKLE_STEPS, SAVE_ALONE
from evalsvc.checkpoints.tree import Array, Name, Record
from evalsvc.system.errors import BadInput

_MAX_AXES = 16
BFLOAT16 = "V2"
"""numpy has no such type, and the package that adds it is slow to import."""
_STORAGE_TYPES = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": BFLOAT16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


@dataclass(slots=True)
class Storage:
    """The bytes behind tensors. An old torch file gives them only after the pickle."""

    kind: str
    values: Array | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind not in _STORAGE_TYPES:
            raise BadInput(f"it holds tensors of type {self.kind:.40}. Save float weights.")
        return np.dtype(_STORAGE_TYPES[self.kind])


def from_bytes(data: bytes | memoryview, dtype: np.dtype[Any]) -> Array:
    if dtype == BFLOAT16:  # the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype)


class Rebuilder:
    """Rebuilds each object once, so shared and circular references cost nothing more."""

    def __init__(self) -> None:
        self._done: dict[int, Any] = {}
        self._copied = 0

    def rebuild(self, node: Any, depth: int = 0) -> Any:
        if not isinstance(node, dict | list | tuple | Call):
            return node
        if id(node) in self._done:
            return self._done[id(node)]
        if depth > MAX_NESTING:
            raise BadInput(f"its contents nest over {MAX_NESTING} levels deep. {SAVE_ALONE}")
        self._done[id(node)] = None  # what an object sees of itself
        built: Any
        if isinstance(node, Call):
            built = self._object(node, depth + 1)
        elif isinstance(node, dict):
            built = {key: self.rebuild(value, depth + 1) for key, value in node.items()}
        else:
            built = [self.rebuild(item, depth + 1) for item in node]
        self._done[id(node)] = built
        return built

    def _object(self, call: Call, depth: int) -> Any:
        origin = call.maker if isinstance(call.maker, Name) else Name("", "")
        args, state = self.rebuild(call.args, depth), self.rebuild(call.state, depth)
        match origin.module.partition(".")[0], origin.name:
            case "torch", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _tensor(*args[:4])
            case "torch", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return args[0]
            case "torch", "_rebuild_from_type_v2" if isinstance(args[2][0], Storage):
                return _tensor(*args[2][:4])
            case "torch", "_rebuild_device_tensor_from_cpu_tensor" | "OptimizedModule":
                return args[0]
            case "torch", "_load_from_bytes":
                raise BadInput(f"it was written by pickle, not torch.save. {SAVE_ALONE}")
            case "_codecs", "encode":
                return args[0]  # bytes as Latin-1 text; `_array` encodes those that matter
            case "numpy", "dtype":
                known = re.fullmatch(r"[biuf][1248]", as_key(args[0]))
                return np.dtype(state[1] + args[0]) if known else None
            case "numpy", "scalar":
                scalar = self._array(args[1], args[0], [])
                return None if scalar is None else scalar.item()
            case "numpy", "_reconstruct" if not state[1] and isinstance(state[4], list):
                return state[4][0]  # how np.save wraps a dict
            case "numpy", "_reconstruct":
                return self._array(state[4], state[2], state[1], "F" if state[3] else "C")
            case "numpy", "_frombuffer" if args[3] == "K":  # a transposed view
                array = self._array(*args[:3])
                return None if array is None else array.transpose(args[4])
            case "numpy", "_frombuffer":
                return self._array(*args[:4])
        record = Record(origin)
        for key, value in call.entries.items():
            record[key] = self.rebuild(value, depth)
        if origin.name == "OrderedDict":
            record.update(as_dict(args[0]) if args else {})  # as Python 2 wrote it
            record.modules = tuple(state.get("_metadata", ())) if isinstance(state, dict) else ()
        elif isinstance(state, dict):
            record.update(state)
        # Objects can share one large state, which the file then holds only once.
        self._copied += len(record) + len(record.modules)
        if self._copied > MAX_PICKLE_STEPS:
            raise BadInput(f"it holds too many objects. {SAVE_ALONE}")
        return record

    def _array(self, data: Any, dtype: Any, shape: list[int], order: Any = "C") -> Array | None:
        """None for arrays of objects or text, which no network holds."""
        if not isinstance(dtype, np.dtype):
            return None
        if isinstance(data, str):
            if id(data) not in self._done:
                self._done[id(data)] = data.encode("latin-1")
            data = self._done[id(data)]
        return np.frombuffer(data, dtype).reshape(shape, order=order)


def _tensor(storage: Storage, offset: int, shape: list[int], strides: list[int]) -> Array:
    if storage.values is None:
        raise ValueError("a tensor has no data")
    return strided(storage.values, offset, shape, strides)


def strided(values: Array, offset: int, shape: list[int], strides: list[int]) -> Array:
    if len(shape) > _MAX_AXES or len(shape) != len(strides):
        raise ValueError("a tensor has an impossible shape")
    if not all(isinstance(n, int) and 0 <= n < 2**40 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor has an impossible shape")
    if 0 in shape:
        return values[:0]
    if offset + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) >= len(values):
        raise ValueError("a tensor reaches past its data")
    return as_strided(values[offset:], shape, [step * values.itemsize for step in strides])
