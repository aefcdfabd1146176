"""Adds nodes and constants to an ONNX model."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from evalsvc.export.proto import AttributeProto, ModelProto, TensorProto
from evalsvc.spec.network import Head
from evalsvc.spec.search import Search
from evalsvc.spec.signature import GRAPH_KEY, Port, Signature

OPSET, IR_VERSION = 20, 9
TENSOR_TYPES = {
    "float32": TensorProto.FLOAT,
    "int64": TensorProto.INT64,
    "uint8": TensorProto.UINT8,
}


class Builder:
    """Starts a new model, or extends a serialized one. Tensors are passed around by name."""

    def __init__(self, serialized: bytes | None = None) -> None:
        self.model = ModelProto()
        self._graph = self.model.graph
        if serialized is None:
            self.model.ir_version, self.model.producer_name = IR_VERSION, "evalsvc"
            self.model.opset_import.add(domain="", version=OPSET)
            self._graph.name = "q_network"
        else:
            self.model.ParseFromString(serialized)
            self._graph = self.model.graph

    def input(self, name: str, dtype: str, shape: Sequence[int]) -> str:
        _describe(self._graph.input.add(name=name), dtype, shape)
        return name

    def output(self, name: str, tensor: str, shape: Sequence[int]) -> None:
        self.op("Identity", tensor, name=name)
        _describe(self._graph.output.add(name=name), "float32", shape)

    def constant(self, values: ArrayLike, dtype: str = "float32", name: str = "") -> str:
        array = np.asarray(values, dtype)
        name = name or f"evalsvc/constant{len(self._graph.initializer)}"
        self._graph.initializer.add(
            name=name, data_type=TENSOR_TYPES[dtype], dims=array.shape, raw_data=array.tobytes()
        )
        return name

    def integers(self, *values: int) -> str:
        return self.constant(values, "int64")

    def op(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """Attributes are integers or lists of them."""
        name = name or f"evalsvc/{kind}{len(self._graph.node)}"
        node = self._graph.node.add(op_type=kind, name=name, input=inputs, output=[name])
        for key, value in attributes.items():
            if isinstance(value, int):
                node.attribute.add(name=key, type=AttributeProto.INT, i=value)
            else:
                node.attribute.add(name=key, type=AttributeProto.INTS, ints=value)
        return name

    def reshape(self, tensor: str, *shape: int) -> str:
        """To [rows, *shape]."""
        return self.op("Reshape", tensor, self.integers(-1, *shape))

    def columns(self, tensor: str, start: int, stop: int) -> str:
        return self.op("Slice", tensor, *map(self.integers, (start, stop, 1)))

    def mean_of_last(self, tensor: str, size: int) -> str:
        """As a product, since ReduceMean rounds differently by a row's place in the batch."""
        return self.op("MatMul", tensor, self.constant(np.full((size, 1), 1 / size)))

    def annotate(self, key: str, value: str) -> None:
        earlier = [entry for entry in self.model.metadata_props if entry.key == key]
        (earlier[0] if earlier else self.model.metadata_props.add(key=key)).value = value

    def annotation(self, key: str) -> str | None:
        return next((e.value for e in self.model.metadata_props if e.key == key), None)

    def attach(self, name: str, graph: "Builder") -> None:
        """A further graph of the same model, which so stays one valid file with one hash."""
        self.annotate(GRAPH_KEY + name, base64.b64encode(graph.serialize()).decode())

    def attached(self) -> dict[str, bytes]:
        return {
            entry.key.removeprefix(GRAPH_KEY): base64.b64decode(entry.value)
            for entry in self.model.metadata_props
            if entry.key.startswith(GRAPH_KEY)
        }

    def signature(self) -> Signature:
        outputs, head = _ports(self._graph.output), self.annotation("evalsvc.head") or ""
        plain = Head(kind="scalar" if "q" in outputs else "policy")
        search = self.annotation("evalsvc.search")
        return Signature(
            kind=self.annotation("evalsvc.kind") or "q",
            inputs=_ports(self._graph.input),
            outputs=outputs,
            head=Head.model_validate_json(head) if "distribution" in outputs else plain,
            search=Search.model_validate_json(search) if search else None,
        )

    def serialize(self) -> bytes:
        return bytes(self.model.SerializeToString(deterministic=True))


def _ports(described: Any) -> dict[str, Port]:
    dtypes = {number: name for name, number in TENSOR_TYPES.items()}
    tensors = {port.name: port.type.tensor_type for port in described}
    return {
        name: Port(tuple(dim.dim_value for dim in one.shape.dim[1:]), dtypes[one.elem_type])
        for name, one in tensors.items()
    }


def _describe(port: Any, dtype: str, shape: Sequence[int]) -> None:
    tensor = port.type.tensor_type
    tensor.elem_type = TENSOR_TYPES[dtype]
    tensor.shape.dim.add(dim_param="batch")
    for size in shape:
        tensor.shape.dim.add(dim_value=size)
