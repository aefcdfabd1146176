"""Reads a `torch.export` archive as data: its graph is JSON, which becomes an ONNX model."""

import json
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats.containers import read_member
from evalsvc.checkpoints.formats.rebuild import strided
from evalsvc.checkpoints.graphs.onnx_file import MAX_NODES, read_onnx
from evalsvc.checkpoints.graphs.writer import GraphWriter
from evalsvc.checkpoints.limits import SAVE_ALONE
from evalsvc.checkpoints.structure.layers import check_parameters
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

_TYPES = {1: "u1", 4: "<i4", 5: "<i8", 7: "<f4", 8: "<f8"}
"""By the numbers of torch's serialisation schema."""
_UNARY = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "selu": "Selu", "mish": "Mish"}
_UNARY |= {"exp": "Exp", "cos": "Cos", "neg": "Neg"}
_UNARY |= dict.fromkeys(("clone", "contiguous", "detach", "alias", "lift_fresh_copy"), "Identity")
_BINARY = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "matmul": "MatMul"}
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "amax": "ReduceMax"}
_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "_unsafe_view")
_CHECKS = ("sym_size", "_assert_tensor_metadata")


def read_pt2(archive: zipfile.ZipFile) -> Contents:
    names = archive.namelist()
    root = next(name for name in names if name.endswith("/archive_format")).rpartition("/")[0]
    if f"{root}/data/weights/model_weights_config.json" not in names:
        raise BadInput(f"it is a torch.export file of an old or compiled kind. {SAVE_ALONE}")
    program = json.loads(read_member(archive, f"{root}/models/model.json"))["graph_module"]
    if len(program["graph"]["nodes"]) > MAX_NODES:
        raise BadInput(f"it has over {MAX_NODES:,} operators. Check that this is the right file.")
    writer = _AtenWriter(program["graph"]["tensor_values"])
    arrays, inputs = _arrays(archive, root), []
    for entry in program["signature"]["input_specs"]:
        ((kind, source),) = entry.items()
        if kind == "user_input":
            inputs.append(writer.port(_value(source["arg"])))
        else:
            writer.constant(arrays[source[f"{kind}_name"]], source["arg"]["name"])
    for node in program["graph"]["nodes"]:
        writer.add(node)
    outputs = [writer.port(_value(output)) for output in program["graph"]["outputs"]]
    return replace(read_onnx(writer.model(inputs, outputs)), format="torch-export")


def _arrays(archive: zipfile.ZipFile, root: str) -> dict[str, Array]:
    arrays = {}
    for kind in ("weights", "constants"):
        folder = f"{root}/data/{kind}"
        listing = json.loads(read_member(archive, f"{folder}/model_{kind}_config.json"))["config"]
        files = {entry["path_name"] for entry in listing.values()}
        data = {file: read_member(archive, f"{folder}/{file}") for file in files}
        for name, entry in listing.items():
            if entry["use_pickle"]:
                raise BadInput(f"its {name:.80} is an object, not a plain tensor. {SAVE_ALONE}")
            meta = entry["tensor_meta"]
            shape, strides = ([*map(_value, meta[key])] for key in ("sizes", "strides"))
            values = np.frombuffer(data[entry["path_name"]], _type(meta))
            arrays[name] = strided(values, _value(meta["storage_offset"]), shape, strides)
    check_parameters(sum(array.size for array in arrays.values()))
    return arrays


def _type(meta: dict[str, Any]) -> np.dtype[Any]:
    if meta["dtype"] not in _TYPES:
        raise BadInput("it computes in a type other than float32. Export it in float32.")
    return np.dtype(_TYPES[meta["dtype"]])


def _value(argument: dict[str, Any]) -> Any:
    """A tensor by its name, a plain value as it is, and None for a size that is left free."""
    ((kind, value),) = argument.items()
    if kind in ("as_none", "as_expr"):
        return None
    return value["name"] if kind == "as_tensor" else value


class _AtenWriter(GraphWriter):
    def __init__(self, tensors: dict[str, Any]) -> None:
        super().__init__()
        self._tensors = tensors

    def port(self, name: str) -> Any:
        return helper.make_tensor_value_info(name, self._element(name), self._shape(name))

    def add(self, node: dict[str, Any]) -> None:
        kind = node["target"].removeprefix("torch.ops.aten.").partition(".")[0].removesuffix("_")
        if kind in _CHECKS:
            return
        given = {one["name"]: _value(one["arg"]) for one in node["inputs"]}
        if given.get("train") or given.get("training"):
            raise BadInput("it was exported in training mode. Call .eval(), and export it again.")
        name = _value(node["outputs"][0]) if node["outputs"] else ""
        result = self._write(kind, given, name) if name in self._tensors else None
        if result is None:
            raise BadInput(
                f"it uses {node['target']:.60} in a way that evalsvc does not read. Export it "
                "with torch.onnx.export, and evaluate that."
            )
        self.op("Identity", result, name=name)

    def _write(self, kind: str, given: dict[str, Any], name: str) -> str | None:
        """None for an operator, or an argument, that has no counterpart here."""
        op, (x, *_), get = self.op, given.values(), given.get
        number = _type(self._tensors[name]).type

        def operand(value: Any) -> str:
            if value is None or not isinstance(value, str):
                return "" if value is None else self.constant(number(value))
            same = self._element(value) == self._element(name)
            return value if same else op("Cast", value, to=self._element(name))

        match kind:
            case _ if kind in _UNARY or kind.endswith("dropout"):
                return op(_UNARY.get(kind, "Identity"), x)
            case _ if kind in _BINARY and get("alpha", 1) == 1 and not get("rounding_mode"):
                return op(_BINARY[kind], operand(x), operand(given["other"]))
            case _ if kind in _REDUCTIONS:
                axes = [self.constant(given["dim"])] if get("dim") else []
                return op(_REDUCTIONS[kind], x, *axes, keepdims=int(get("keepdim", False)))
            case _ if kind in _RESHAPES and None not in self._shape(name)[1:]:
                return op("Reshape", x, self.constant([-1, *self._shape(name)[1:]]))
            case "expand" | "expand_as" if None not in self._shape(name)[1:]:
                return op("Expand", x, self.constant([1, *self._shape(name)[1:]]))
            case "to" | "_to_copy":
                return op("Cast", x, to=self._element(name))
            case "cat":
                return op("Concat", *(one["name"] for one in x), axis=get("dim", 0))
            case "slice" if get("step", 1) == 1:
                ends = (get("start") or 0, 2**62 if get("end") is None else given["end"])
                return op("Slice", x, *(self.constant([at]) for at in (*ends, get("dim", 0))))
            case "permute":
                axes = given["dims"]
                return op("Transpose", x, perm=[axis % len(axes) for axis in axes])
            case "linear":
                product = op("MatMul", x, op("Transpose", given["weight"]))
                return op("Add", product, given["bias"]) if get("bias") else product
            case "conv2d" if not isinstance(get("padding"), str):
                weights = filter(None, (given["weight"], get("bias")))
                return op("Conv", x, *weights, group=get("groups", 1), **_window(given, [1, 1]))
            case "max_pool2d" if not get("ceil_mode"):
                kernel = given["kernel_size"]
                return op("MaxPool", x, kernel_shape=kernel, **_window(given, kernel))
            case "embedding":
                return op("Gather", x, given["indices"])
            case "batch_norm" if given["weight"] and given["bias"]:
                arrays = (given[key] for key in ("weight", "bias", "running_mean", "running_var"))
                return op("BatchNormalization", x, *arrays, epsilon=given["eps"])
            case "layer_norm" if get("weight") and get("bias"):
                settings = {"axis": -len(given["normalized_shape"]), "epsilon": get("eps", 1e-5)}
                return op("LayerNormalization", x, given["weight"], given["bias"], **settings)
            case "softmax" | "log_softmax":
                return op("Softmax" if kind == "softmax" else "LogSoftmax", x, axis=given["dim"])
            case "leaky_relu":
                return op("LeakyRelu", x, alpha=float(get("negative_slope", 0.01)))
            case "elu" if get("scale", 1) == get("input_scale", 1) == 1:
                return op("Elu", x, alpha=float(get("alpha", 1)))
            case "gelu":
                return op("Gelu", x, approximate=get("approximate", "none"))
            case "silu":
                return op("Mul", x, op("Sigmoid", x))
            case "clamp":
                return op("Clip", x, operand(get("min")), operand(get("max")))
        return None

    def _shape(self, name: str) -> list[int | None]:
        return [*map(_value, self._tensors[name]["sizes"])]

    def _element(self, name: str) -> int:
        return int(helper.np_dtype_to_tensor_dtype(_type(self._tensors[name])))


def _window(given: dict[str, Any], strides: list[int]) -> dict[str, Any]:
    return {
        "strides": given.get("stride") or strides,
        "pads": 2 * given.get("padding", [0, 0]),
        "dilations": given.get("dilation", [1, 1]),
    }
