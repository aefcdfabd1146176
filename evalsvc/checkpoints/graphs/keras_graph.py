"""Writes the layers that a Keras file lists as an ONNX model."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.graphs.onnx_file import MAX_NODES, read_onnx
from evalsvc.checkpoints.graphs.onnx_ports import dimensions
from evalsvc.checkpoints.graphs.writer import GraphWriter
from evalsvc.checkpoints.tree import Array
from evalsvc.export.builder import OPSET
from evalsvc.system.errors import BadInput

TO_ONNX = "Export the model to ONNX, and evaluate that."
PASSIVE = re.compile(r"\w*Dropout\w*|GaussianNoise|Identity|InputLayer|ActivityRegularization")
_PLAIN = {name.lower(): name for name in ("Relu", "Tanh", "Sigmoid", "Elu", "Selu", "Gelu", "Mish")}
_PLAIN |= {"linear": "Identity", "softplus": "Softplus", "softmax": "Softmax"}
_PLAIN |= {"log_softmax": "LogSoftmax"}
_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul"}
_ARITHMETIC |= dict.fromkeys(("divide", "truedivide", "truediv"), "Div")
_REDUCTIONS = {"mean": "ReduceMean", "max": "ReduceMax", "sum": "ReduceSum"}
_USUAL: dict[str, Any] = {"threshold": 0, "rms_scaling": False, "invert": False, "lora_rank": None}
_USUAL |= {"quantization_config": None, "renorm": False}

Layer = dict[str, Any]


def read_listing(
    model: dict[str, Any], arrays: dict[str, list[Array]], *, by_place: bool
) -> Contents:
    """With `by_place`, a layer's arrays go by its class and place, as in a `.keras` file."""
    listing, writer, counts = model["layers"], _KerasWriter(), Counter[str]()
    if len(listing) > MAX_NODES:
        raise BadInput(f"it has over {MAX_NODES:,} layers. Check that this is the right file.")
    first = listing[0]["config"]
    shape = first.get("batch_shape") or first.get("batch_input_shape") or model["build_input_shape"]
    by_index = any(layer["class_name"] == "Embedding" for layer in listing)
    source = writer.input(shape, TensorProto.INT64 if by_index else TensorProto.FLOAT)
    last = source
    for layer in listing:
        kind, name = layer["class_name"], layer["config"]["name"]
        place = re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        place += f"_{counts[kind]}" * bool(counts[kind])
        counts[kind] += 1
        if counts["InputLayer"] > 1 or len(layer.get("inbound_nodes", ())) > 1:
            raise BadInput(f"it has several inputs, or calls a layer twice. {TO_ONNX}")
        result = writer.layer(layer, last, arrays.pop(place if by_place else name, []))
        if result is None:
            raise BadInput(f"its layer {name:.60} is a {kind:.40} that evalsvc lacks. {TO_ONNX}")
        last = writer.named(name, result)
    ends = [*_sources(model["output_layers"])] if "output_layers" in model else [last]
    return replace(read_onnx(writer.model_from(source, ends)), format="keras")


def _sources(given: Any) -> Iterator[Any]:
    """The layers' names and the numbers among arguments. A tensor is [layer, call, output]."""
    if isinstance(given, dict):
        for one in [given["config"]["keras_history"]] if "class_name" in given else given.values():
            yield from _sources(one)
    elif isinstance(given, list) and given and isinstance(given[0], str):
        yield given[0]
    elif isinstance(given, list):
        for one in given:
            yield from _sources(one)
    else:
        yield given


def _call(layer: Layer, last: str) -> tuple[list[Any], dict[str, Any]]:
    """What it was called with. A Sequential model does not say: it is the layer before."""
    match layer.get("inbound_nodes"):
        case [{"args": arguments, "kwargs": keywords}]:
            return [*_sources(arguments)], keywords
        case [[str(name), _, _, keywords]] | [[[str(name), _, _, keywords]]]:  # Keras 2
            return [name, *_sources(keywords.get("y", []))], keywords
        case [arguments]:
            return [*_sources(arguments)], {}
    return [last], {}


class _KerasWriter(GraphWriter):
    """It follows each tensor's shape, which padding depends on."""

    def __init__(self) -> None:
        super().__init__()
        self._types: dict[str, Any] = {}
        self._integers: dict[str, TensorProto] = {}

    def input(self, shape: list[int | None], element: int) -> str:
        self._types["/observation"] = helper.make_tensor_type_proto(element, ["batch", *shape[1:]])
        return "/observation"

    def constant(self, values: Any, name: str = "") -> str:
        name, tensor = super().constant(values, name), self.constants[-1]
        self._types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_type == TensorProto.INT64:
            self._integers[name] = tensor
        return name

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        name = super().op(kind, *inputs, name=name, **attributes)
        self._types |= onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(kind, OPSET),
            self.nodes[-1],
            {one: self._types[one] for one in inputs},
            {one: self._integers[one] for one in inputs if one in self._integers},
        )
        return name

    def named(self, name: str, tensor: str) -> str:
        return self.op("Identity", tensor, name=name)

    def model_from(self, source: str, ends: list[str]) -> bytes:
        return self.model([self._port(source)], [*map(self._port, ends)])

    def layer(self, layer: Layer, last: str, arrays: list[Array]) -> str | None:
        """None for a layer, or a setting, that has no counterpart here."""
        arguments, keywords = _call(layer, last)
        given, kind, op, number = layer["config"] | keywords, layer["class_name"], self.op, self._f
        if keywords.get("training") or any(given.get(k, v) != v for k, v in _USUAL.items()):
            return None
        # Arithmetic on tensors is a layer too: `Mean` in Keras 3, `math.reduce_mean` in Keras 2.
        function = re.split("[._]", given["function"])[-1] if kind == "TFOpLambda" else kind.lower()
        x, *_ = operands = [one if isinstance(one, str) else number(one) for one in arguments]
        match kind:
            case _ if PASSIVE.fullmatch(kind):
                return x
            case _ if function in _ARITHMETIC and len(operands) > 1:
                return reduce(lambda a, b: op(_ARITHMETIC[function], a, b), operands)
            case _ if function in _REDUCTIONS and given.get("axis") is not None:
                axes, keep = self.constant(np.ravel(_plain(given["axis"]))), given.get("keepdims")
                return op(_REDUCTIONS[function], x, axes, keepdims=int(bool(keep)))
            case "Dense" | "Conv2D":
                kernel, *bias = arrays
                y = self._conv(x, kernel, given) if kernel.ndim == 4 else self._dense(x, kernel)
                if bias:
                    planes_first = given.get("data_format") == "channels_first"
                    y = op("Add", y, number(bias[0][:, None, None] if planes_first else bias[0]))
                return self._activated(y, given["activation"])
            case "MaxPooling2D" | "AveragePooling2D":
                pool, size = kind.removesuffix("ing2D"), given["pool_size"]
                return self._windowed(pool, x, given, size, kernel_shape=size)
            case "Embedding":
                return op("Gather", number(arrays[0]), x)
            case "Flatten":
                if given.get("data_format") == "channels_first" and len(self._shape(x)) == 4:
                    x = op("Transpose", x, perm=[0, 2, 3, 1])
                return op("Flatten", x)
            case "Reshape":
                return op("Reshape", x, self.constant([0, *given["target_shape"]]))
            case "Permute":
                return op("Transpose", x, perm=[0, *given["dims"]])
            case "Concatenate":
                return op("Concat", *operands, axis=given["axis"])
            case "Rescaling":
                return op("Add", op("Mul", x, number(given["scale"])), number(given["offset"]))
            case "BatchNormalization" | "LayerNormalization" | "Normalization":
                return self._normalised(kind, x, given, arrays)
            case "Activation":
                return self._activated(x, given["activation"])
            case "Softmax":
                return op("Softmax", x, axis=given["axis"])
            case "ELU":
                return op("Elu", x, alpha=float(given["alpha"]))
            case "PReLU":
                return op("PRelu", x, number(arrays[0]))
            case "ReLU" | "LeakyReLU":
                slope, most = (
                    given.get("negative_slope", given.get("alpha")),
                    given.get("max_value"),
                )
                y = op("LeakyRelu", x, alpha=float(slope)) if slope else op("Relu", x)
                return y if most is None else op("Min", y, number(most))
        return None

    def _dense(self, x: str, kernel: Array) -> str:
        return self.op("MatMul", x, self._f(kernel))

    def _conv(self, x: str, kernel: Array, given: Layer) -> str:
        dilations = given["dilation_rate"]
        size = [(side - 1) * by + 1 for side, by in zip(kernel.shape, dilations, strict=False)]
        weights, groups = self._f(kernel.transpose(3, 2, 0, 1)), given.get("groups", 1)
        return self._windowed("Conv", x, given, size, weights, dilations=dilations, group=groups)

    def _windowed(
        self, kind: str, x: str, given: Layer, size: list[int], *weights: str, **more: Any
    ) -> str:
        last = given.get("data_format") != "channels_first"
        x = self.op("Transpose", x, perm=[0, 3, 1, 2]) if last else x
        sides, strides = np.array(self._shape(x)[2:]), given["strides"]
        extra = (np.array(size) - 1 - (sides - 1) % strides).clip(0) * (given["padding"] == "same")
        pads = np.concatenate([extra // 2, extra - extra // 2]).tolist()
        y = self.op(kind, x, *weights, strides=strides, pads=pads, **more)
        return self.op("Transpose", y, perm=[0, 2, 3, 1]) if last else y

    def _normalised(self, kind: str, x: str, given: Layer, arrays: list[Array]) -> str | None:
        if np.ravel(given["axis"]).tolist() not in ([-1], [len(self._shape(x)) - 1]):
            return None
        op, number = self.op, self._f
        if kind == "Normalization":
            mean, variance = arrays or (given["mean"], given["variance"])
            return op("Div", op("Sub", x, number(mean)), number(np.sqrt(variance).clip(1e-7)))
        width, rest = self._shape(x)[-1] or 0, iter(arrays)
        gain = next(rest) if given["scale"] else np.ones(width)
        shift = next(rest) if given["center"] else np.zeros(width)
        if kind == "LayerNormalization":
            return op(kind, x, number(gain), number(shift), epsilon=float(given["epsilon"]))
        mean, variance = rest
        gain = gain / np.sqrt(variance.astype(float) + given["epsilon"])
        return op("Add", op("Mul", op("Sub", x, number(mean)), number(gain)), number(shift))

    def _activated(self, x: str, name: Any) -> str:
        if name in ("swish", "silu"):
            return self.op("Mul", x, self.op("Sigmoid", x))
        if name == "leaky_relu":
            return self.op("LeakyRelu", x, alpha=0.2)
        if not isinstance(name, str) or name not in _PLAIN:
            raise BadInput(f"its activation is {name!s:.60}, which evalsvc lacks. {TO_ONNX}")
        return self.op(_PLAIN[name], x)

    def _f(self, values: Any) -> str:
        return self.constant(np.asarray(values, np.float32))

    def _port(self, name: str) -> Any:
        return helper.make_value_info(name, self._types[name])

    def _shape(self, name: str) -> list[int | None]:
        return dimensions(self._port(name))


def _plain(value: Any) -> Any:
    """Keras wraps a tuple."""
    return value["config"] if isinstance(value, dict) else value
