"""Reads Flax's parameters, from msgpack or a pickle, and lays them out as torch does."""

import re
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
from evalsvc.checkpoints.structure.names import listed, words
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

_ARRAY, _SCALAR = 1, 3
"""Flax's msgpack extension types."""
_OPTIMIZERS = {"opt", "optimizer", "optim"}
_LAYER_NORM_EPSILON, _BATCH_NORM_EPSILON = 1e-6, 1e-5
_COUNTED = re.compile(
    r"(?i)((?P<layer>dense|conv|conv2d)|(?P<norm>layer|batch)_?norm(alization)?)_[0-9]{1,9}"
)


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
    if tree.keys() == {"0", "1"} and "env_id" in tree["0"] and len(tree["1"]) == 3:  # CleanRL's PPO
        parts = dict(zip(("network", "actor", "critic"), tree["1"].values(), strict=True))
        # Its env_id is EnvPool's, not Gymnasium's.
        tree = {"model_weights": parts, "args": tree["0"] | {"env_id": None}}
    converter = _Converter()
    contents = read_dict(converter.convert(tree), "flax")
    stated = Reading(flatten="hwc", norm_epsilon=converter.norm_epsilon)
    return replace(contents, stated=contents.stated.under(stated))


def torch_layout(kernel: Array) -> Array:
    """[inputs, outputs] as [outputs, inputs], and [H, W, inputs, outputs] likewise."""
    return kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T


def with_norms_placed(modules: dict[str, Any]) -> dict[str, Any]:
    """Names each norm for its layer, where Flax or Keras numbered the modules by their class.

    `LayerNorm_1` may then follow `Dense_0`, so its number would mislead.
    """
    counted = {name: found for name in modules if (found := _COUNTED.fullmatch(name))}
    shapes = {name: modules[name]["weight"].shape for name in counted}
    made = {shape[0] for shape in shapes.values() if len(shape) == 2}

    def place(name: str) -> tuple[int, bool, int]:
        """Shapes come first, since `Dense(2)(Dense(8)(x))` numbers the outer layer 0."""
        shape = shapes[name]
        return -len(shape), len(shape) == 2 and shape[1] in made, int(name.rpartition("_")[2])

    ordered = sorted(counted, key=place)
    layers = [name for name in ordered if counted[name]["layer"]]
    norms = [name for name in ordered if not counted[name]["layer"]]
    if not layers or len({counted[name]["norm"] for name in norms}) != 1:
        return modules

    def owners(norms: list[str], layers: list[str]) -> list[str | None]:
        left = iter(layers)
        return [
            next((one for one in left if shapes[one][0] == shapes[norm][0]), None) for norm in norms
        ]

    earliest = owners(norms, layers)
    if None in earliest:
        return modules
    if earliest != owners(norms[::-1], layers[::-1])[::-1]:
        raise BadInput(
            f"nothing shows which layers {listed(norms)} normalise. Export it to ONNX, and "
            "evaluate that."
        )
    names = {norm: f"{layer}_norm" for norm, layer in zip(norms, earliest, strict=True)}
    return {names.get(name, name): module for name, module in modules.items()}


def flattened(modules: dict[str, Any]) -> dict[str, Any]:
    """Sorted, which says that the order of the layers is not known."""
    flat = {name: x for name, x in modules.items() if not isinstance(x, dict)}
    for name in modules.keys() - flat.keys():
        flat |= {f"{name}.{key}": x for key, x in modules[name].items()}
    return dict(sorted(flat.items()))


class _Converter:
    def __init__(self) -> None:
        self._visits = 0
        self.norm_epsilon: float | None = None

    def convert(
        self, tree: dict[Any, Any], statistics: Any = None, depth: int = 0
    ) -> dict[str, Any]:
        """`statistics` is the same place under `batch_stats`, which Flax keeps apart."""
        self._visits += len(tree)
        if depth > MAX_NESTING or self._visits > MAX_PICKLE_STEPS:
            raise BadInput(f"it holds too many nested objects to search. {SAVE_ALONE}")
        statistics = statistics or {}
        if isinstance(tree.get("scale"), np.ndarray) and "bias" in tree:
            return self._norm(tree, statistics)
        converted: dict[str, Any] = {}
        for key, value in ((str(key), value) for key, value in tree.items()):
            if isinstance(value, dict):
                if words(key) & _OPTIMIZERS or key == "batch_stats":
                    continue
                own = statistics.get(key)
                own = tree.get("batch_stats", statistics) if "params" in words(key) else own
                if (
                    "scale" in value
                    and not own
                    and words(key) & {"batch", "bn", "group", "instance"}
                ):
                    raise BadInput(
                        f"its {key:.60} is a group norm, or a batch norm whose batch_stats were "
                        "not saved. Export it to ONNX, and evaluate that."
                    )
                converted[key] = self.convert(value, own, depth + 1)
            elif key in ("kernel", "embedding") and isinstance(value, np.ndarray):
                converted["weight"] = torch_layout(value) if key == "kernel" else value
            else:
                converted[key] = value
        if any(isinstance(x, dict) and "weight" in x for x in converted.values()):
            return flattened(with_norms_placed(converted))
        return converted

    def _norm(self, own: dict[str, Array], statistics: dict[str, Array]) -> dict[str, Array]:
        self.norm_epsilon = _LAYER_NORM_EPSILON
        norm = {"weight": own["scale"], "bias": own["bias"]}
        if statistics:
            variance = statistics["var"] + _BATCH_NORM_EPSILON - _LAYER_NORM_EPSILON
            norm |= {"running_mean": statistics["mean"], "running_var": variance}
        return norm
