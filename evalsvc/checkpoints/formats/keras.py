"""Reads Keras files, `.keras` and `.h5`, without Keras."""

import io
import json
import re
import zipfile
from collections import Counter
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats.containers import read_member
from evalsvc.checkpoints.formats.flax import torch_layout
from evalsvc.checkpoints.limits import MAX_ARCHIVE_ENTRIES, check_size
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.names import numbers
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

HDF5_START = b"\x89HDF"
_TO_ONNX = "Export the model to ONNX, and evaluate that."
_ACTIVATIONS = {name: name for name in ("relu", "tanh", "sigmoid", "elu", "selu", "gelu", "silu")}
_ACTIVATIONS |= {"linear": "none", "swish": "silu"}
_PASSIVE = ("InputLayer", "Flatten", "Dropout", "GaussianNoise", "Identity")
_DEFAULTS: dict[str, Any] = {
    "padding": "valid",
    "data_format": "channels_last",
    "dilation_rate": [1, 1],
    "groups": 1,
    "max_value": None,
    "negative_slope": 0,
    "threshold": 0,
}

Layers = dict[str, list[Array]]
"""The arrays of each layer that has any, in Keras's order: kernel, then bias."""


def read_keras_zip(archive: zipfile.ZipFile) -> Contents:
    config = json.loads(read_member(archive, "config.json"))
    return read_keras(read_member(archive, "model.weights.h5"), config)


def read_keras(data: bytes, config: dict[str, Any] | None = None) -> Contents:
    try:
        import h5py
    except ImportError:
        raise BadInput('reading a Keras file needs h5py: pip install "evalsvc[keras]".') from None
    with h5py.File(io.BytesIO(data)) as file:
        if named := "model_config" in file.attrs:
            config = json.loads(file.attrs["model_config"])
        layers = _layers(_datasets(file))
    listing = config and config["config"]
    listing = listing.get("layers") if isinstance(listing, dict) else listing
    if listing is None:  # weights alone, or a subclass, whose layers are made by its code
        return Contents(format="keras", body=_state_dict(layers), stated=Reading(flatten="hwc"))
    return _described(listing, layers, by_place=not named)


def _datasets(file: Any) -> dict[str, Array]:
    """`visititems` follows no link out of the file, but a dataset can keep its data elsewhere."""
    found: dict[str, Any] = {}
    file.visititems(lambda name, item: found.update({name: item} if hasattr(item, "dtype") else {}))
    wanted = {name: x for name, x in found.items() if not name.startswith(("optimizer", "metrics"))}
    if len(found) > MAX_ARCHIVE_ENTRIES or any(x.external or x.is_virtual for x in found.values()):
        raise BadInput(f"it is an HDF5 file, but not one that Keras wrote. {_TO_ONNX}")
    check_size(sum(x.nbytes for x in wanted.values()), "unpacks to")
    return {name: x[()] for name, x in wanted.items() if x.dtype.kind == "f"}


def _layers(datasets: dict[str, Array]) -> Layers:
    """Keras 3 saves `layers/dense/vars/0`, and older files `dense/dense/kernel:0`."""
    groups: dict[tuple[str, ...], list[Array]] = {}
    for path in sorted(datasets, key=lambda path: -datasets[path].ndim):
        parts = re.split(r"[/\\]", path.removeprefix("model_weights/"))[:-1]
        owner = tuple(part for part in parts if part != "vars")
        groups.setdefault(owner, []).append(datasets[path])
    layers = {"".join(parts[-1:]): arrays for parts, arrays in groups.items()}
    if len(layers) < len(groups):
        raise BadInput(f"it holds several models, one inside another. {_TO_ONNX}")
    return layers


def _state_dict(layers: Layers) -> dict[str, Array]:
    state = {}
    for name, (kernel, *rest) in layers.items():
        if kernel.ndim not in (2, 4) or [x.shape for x in rest] not in ([], [kernel.shape[-1:]]):
            raise BadInput(f"its layer {name:.80} is neither Dense nor Conv2D. {_TO_ONNX}")
        numbered = name if numbers(name) else f"{name}_0"  # Keras counts dense, dense_1, ...
        state[f"{numbered}.weight"] = kernel if "embedding" in name else torch_layout(kernel)
        state |= {f"{numbered}.bias": bias for bias in rest}
    return dict(sorted(state.items()))


def _described(listing: list[dict[str, Any]], layers: Layers, *, by_place: bool) -> Contents:
    """A model whose layers each feed the next, so that its listing leaves nothing to assume.

    With `by_place`, a layer's arrays go by its class and place, as in a `.keras` file.
    """
    chain, counts = Layers(), Counter[str]()
    activations: list[str] = []
    stated: dict[str, Any] = {"flatten": "hwc", "strides": []}
    for layer in listing:
        kind, settings = layer["class_name"], layer["config"]
        odd = [key for key, usual in _DEFAULTS.items() if settings.get(key, usual) != usual]
        if odd or len(set(settings.get("strides", ()))) > 1:
            raise BadInput(f"its {kind:.40} has its own {(odd or ['strides'])[0]}. {_TO_ONNX}")
        if kind in ("Dense", "Conv2D"):
            place = kind.lower() + (f"_{counts[kind]}" if counts[kind] else "")
            counts[kind] += 1
            chain[f"layer_{len(chain)}"] = layers.pop(place if by_place else settings["name"])
            activations.append(_activation(settings["activation"]))
            stated["strides"] += settings.get("strides", [])[:1]
        elif kind in ("Activation", "ReLU") and activations[-1:] == ["none"]:
            activations[-1] = _activation(settings.get("activation", "relu"))
        elif kind == "Rescaling" and not chain and "divisor" not in stated:
            scale, offset = np.ravel(settings["scale"]), np.ravel(settings["offset"])
            stated |= {"divisor": (1 / scale).tolist(), "offset": (-offset / scale).tolist()}
        elif kind not in _PASSIVE:
            raise BadInput(f"it has a {kind:.40} layer, which evalsvc does not read. {_TO_ONNX}")
    if layers or any(map(_skips_a_layer, listing, listing[1:])):
        raise BadInput(f"its layers do not form one chain. {_TO_ONNX}")
    names = [*chain]
    stated |= {"torso": names[:-1], "value_stream": [], "q_stream": names[-1:]}
    stated |= {"activation": activations[:-1] or None, "output_activation": activations[-1]}
    stated["strides"] = stated["strides"] or None
    return Contents(
        format="keras",
        body=_state_dict(chain),
        # Like an ONNX file, it does not say how pixels were scaled before they reached it.
        describes_itself=not stated["strides"] or "divisor" in stated,
        stated=Reading.checked(stated, "its layers"),
    )


def _skips_a_layer(before: dict[str, Any], layer: dict[str, Any]) -> bool:
    """A Functional model names each layer's source. A Sequential one has no need to."""
    sources = layer.get("inbound_nodes")
    return bool(sources) and (
        len(layer["inbound_nodes"]) > 1
        or json.dumps(before["config"]["name"]) not in json.dumps(sources)
    )


def _activation(name: Any) -> str:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise BadInput(f"its activation is {name!s:.60}, which evalsvc lacks. {_TO_ONNX}")
    return _ACTIVATIONS[name]
