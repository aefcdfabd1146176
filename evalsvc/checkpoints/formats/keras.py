"""Reads Keras files, `.keras` and `.h5`, without Keras."""

import io
import json
import re
import zipfile
from dataclasses import replace
from typing import Any, get_args

from evalsvc.checkpoints.contents import Contents, Doubt
from evalsvc.checkpoints.formats.containers import read_member
from evalsvc.checkpoints.formats.flax import flattened, torch_layout, with_norms_placed
from evalsvc.checkpoints.limits import MAX_ARCHIVE_ENTRIES, check_size
from evalsvc.checkpoints.reading import SCALING_KEYS, Reading, either
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.network import Activation
from evalsvc.system.errors import BadInput

HDF5_START = b"\x89HDF"
_TO_ONNX = "Export the model to ONNX, and evaluate that."
_ARRAYS = ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance", "mean", "variance")
_LIKE_BARE_WEIGHTS = re.compile(
    "InputLayer|Dense|Conv2D|Activation|Flatten|Dropout|Permute|Lambda|Add|Subtract"
)
_NORM_POSITION = Doubt(
    'its weights do not show where its norms stand. In a spec, set norm_position = "after" if a '
    'layer\'s activation comes first, as with Dense(activation=...), else "before".',
    ("norm_position",),
    either("norm_position", "after", "before"),
)
_LAMBDA = Doubt(
    "it has a Lambda, which is code and is not run. If that only joins dueling streams, set "
    'centring = "mean" (or "max") in a spec. If it only scales the input, set scaling or divisor. '
    f"Otherwise: {_TO_ONNX}",
    ("centring", *SCALING_KEYS),
    either("centring", "mean", "max"),
)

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
    model = config["config"] if config else {}
    model = {"layers": model} if isinstance(model, list) else model
    if "layers" not in model:  # weights alone, or a subclass, whose layers are made by its code
        return _bare(layers)
    if any(layer["class_name"] == "Lambda" for layer in model["layers"]):
        return _with_code(model["layers"], layers)
    from evalsvc.checkpoints.graphs.keras_graph import read_listing

    return read_listing(model, layers, by_place=not named)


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

    def order(path: str) -> tuple[int, str]:
        name = path.rpartition("/")[2].partition(":")[0]
        return _ARRAYS.index(name) if name in _ARRAYS else -datasets[path].ndim, name

    groups: dict[tuple[str, ...], list[Array]] = {}
    for path in sorted(datasets, key=order):
        parts = re.split(r"[/\\]", path.removeprefix("model_weights/"))[:-1]
        owner = tuple(part for part in parts if part != "vars")
        groups.setdefault(owner, []).append(datasets[path])
    layers = {"".join(parts[-1:]): arrays for parts, arrays in groups.items()}
    if len(layers) < len(groups):
        raise BadInput(f"it holds several models, one inside another. {_TO_ONNX}")
    return layers


def _bare(layers: Layers) -> Contents:
    state, has_norms = {}, False
    for name, (first, *rest) in layers.items():
        numbered = name if name[-1:].isdigit() else f"{name}_0"  # Keras counts dense, dense_1, ...
        shapes = [x.shape for x in rest]
        if first.ndim in (2, 4) and shapes in ([], [first.shape[-1:]]):
            weight = first if "embedding" in name else torch_layout(first)
        elif first.ndim == 1 and len(rest) in (1, 3) and "group" not in name:
            weight, has_norms = first, True
        else:
            raise BadInput(f"its layer {name:.80} is no Dense, Conv2D or norm. {_TO_ONNX}")
        keys = ("weight", "bias", "running_mean", "running_var")
        state[numbered] = dict(zip(keys, (weight, *rest), strict=False))
    return Contents(
        format="keras",
        body=flattened(with_norms_placed(state)),
        stated=Reading(flatten="hwc", norm_epsilon=1e-3 if has_norms else None),
        doubts=(_NORM_POSITION,) * has_norms,
    )


def _with_code(listing: list[dict[str, Any]], layers: Layers) -> Contents:
    """A Lambda is code, so the model counts as bare weights. Most only join dueling streams."""
    for layer in listing:
        if not _LIKE_BARE_WEIGHTS.fullmatch(layer["class_name"]):
            raise BadInput(
                f"it has a Lambda, which is code, and a {layer['class_name']:.40}. {_TO_ONNX}"
            )
    settings = [layer["config"] for layer in listing]
    used = {str(one["activation"]) for one in settings if "activation" in one} - {"linear"}
    linear = [one for one in settings if one.get("activation") == "linear"]
    linear = linear[sum(layer["class_name"] == "Activation" for layer in listing) :]
    known = used <= {*get_args(Activation)} - {"leaky_relu"}  # whose slope differs from torch's
    if len(used) > 1 or len(linear) > 2 or not known:
        raise BadInput(f"it has a Lambda, which is code, and unusual activations. {_TO_ONNX}")
    strides = [one["strides"][0] for one in settings if "strides" in one]
    stated = Reading.checked({"activation": [*used] or None, "strides": strides or None}, "it")
    bare = _bare(layers)
    return replace(bare, stated=bare.stated.under(stated), doubts=(*bare.doubts, _LAMBDA))
