"""Opens an ONNX file, refusing one that could read other files, run for ever or act at random."""

import base64
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from evalsvc.checkpoints.contents import Contents, OnnxModel
from evalsvc.checkpoints.graphs.onnx_ports import FLOATS, KEEP_VALUES, dimensions, input_roles
from evalsvc.checkpoints.limits import MAX_PARAMETERS, check_size
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import as_float32, check_parameters
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.spec.signature import GRAPH_KEY
from evalsvc.system.errors import BadInput

MAX_NODES = 10_000
_RANDOM = ("Random", "Bernoulli")
"""Multinomial only samples the action, which the wrapped graph leaves out."""
_UNBOUNDED = ("Loop", "Scan", "SequenceMap")
_KEEP_SCALE = KEEP_VALUES | {"Sub", "Add", "Clip", "Slice", "Gather", "Pad", "Resize"}
_OWN_KEYS = ("evalsvc.protocol", "evalsvc.training", "evalsvc.checkpoint_id")


def read_onnx(data: bytes) -> Contents:
    model = ModelProto.FromString(data)
    parameters = _check(model)
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if _OWN_KEYS[0] in notes:
        return _read_own(model, notes, parameters)
    port = input_roles(inputs(model))[0][0]
    takes_floats = port.type.tensor_type.elem_type in FLOATS
    takes_raw = not takes_floats or _scales_pixels(model.graph, port.name)
    return Contents(
        format="onnx",
        body=OnnxModel(model, parameters, takes_raw=takes_raw, own=False),
        describes_itself=takes_raw or sum(size != 1 for size in dimensions(port)[1:]) <= 1,
    )


def with_external_data(data: bytes, path: Path) -> bytes:
    """The model in one piece. Only a data file beside `path` is ever opened."""
    model = ModelProto.FromString(data)
    outside = [tensor for tensor in _tensors(model) if tensor.external_data]
    size = len(data)
    for tensor in outside:
        place = {entry.key: entry.value for entry in tensor.external_data}
        source = _data_file(place["location"], path)
        offset = int(place.get("offset", 0))
        length = max(int(place.get("length", source.stat().st_size - offset)), 0)
        check_size(size := size + length, "with its external data takes")
        with source.open("rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        if len(tensor.raw_data) != length:
            raise BadInput(f"{source} is cut short. Copy it again.")
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return bytes(model.SerializeToString(deterministic=True)) if outside else data


def _data_file(name: str, path: Path) -> Path:
    source = path.parent / name
    named_so = name.endswith("data") or name.startswith(f"{path.stem}.")
    if Path(name).name != name or not named_so or source.resolve().parent != path.resolve().parent:
        raise BadInput(
            f"it keeps weights in another file, {name:.100}, and evalsvc opens only a .data file "
            "beside it. Make one file of it: onnx.save(onnx.load(FILE), NEW_FILE)."
        )
    if not source.is_file():
        raise BadInput(f"it keeps its weights in {name:.100}. Put that file beside it.")
    return source


def _tensors(model: ModelProto) -> list[TensorProto]:
    parts = list(graphs(model.graph))
    attributes = [one for graph in parts for node in graph.node for one in node.attribute]
    held = [tensor for one in attributes for tensor in (one.t, *one.tensors) if tensor.ByteSize()]
    return [tensor for graph in parts for tensor in graph.initializer] + held


def inputs(model: ModelProto) -> list[ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [port for port in model.graph.input if port.name not in weights]


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (*([attribute.g] if attribute.HasField("g") else []), *attribute.graphs):
                yield from graphs(inner)


def _read_own(model: ModelProto, notes: dict[str, str], parameters: int) -> Contents:
    protocol = Protocol.model_validate_json(notes["evalsvc.protocol"])
    rules = protocol.atari.model_dump(exclude={"game"}) if protocol.atari else {}
    rules |= protocol.model_dump(include={"epsilon", "max_steps", "risk", "noisy", "simulations"})
    rules["sample"] = protocol.sample or None
    rules |= {"action_mask": protocol.action_mask, "env_kwargs": protocol.env_kwargs or None}
    training = TrainingFacts.model_validate_json(notes["evalsvc.training"])
    for key in [key for key in notes if key.startswith(GRAPH_KEY)]:
        parameters += _check(attached := ModelProto.FromString(base64.b64decode(notes[key])))
        check_sizes(attached)
    # Without its notes it is byte for byte the model that was exported, and shares its episodes.
    for entry in [entry for entry in model.metadata_props if entry.key in _OWN_KEYS]:
        model.metadata_props.remove(entry)
    return Contents(
        format="onnx",
        body=OnnxModel(model, parameters, takes_raw=True, own=True),
        describes_itself=True,
        stated=Reading.of(PlaySettings(env=protocol.env_id, **rules), training, protocol.pixels),
        needs_factory=protocol.env_factory and f"the factory {protocol.env_factory:.100}",
    )


def _check(model: ModelProto) -> int:
    """Returns the number of parameters."""
    if model.functions:
        raise BadInput("it defines functions. Inline them with onnx.inliner, and save it again.")
    del model.training_info[:]
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    if len(nodes) > MAX_NODES:
        raise BadInput(f"it has over {MAX_NODES:,} operators. Check that this is the right file.")
    for node in nodes:
        if node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and len(node.input) > 2):
            raise BadInput(
                f"it draws random numbers ({node.op_type}), so one state would have many Q. "
                "Export it in eval mode, with mean weights and fixed taus."
            )
        if _uses_batch_statistics(node):
            raise BadInput(
                "it was exported in training mode, so its batch norm would mix the states of a "
                "batch. Call .eval() on the network, and export it again."
            )
        if node.op_type in _UNBOUNDED or node.domain not in ("", "ai.onnx"):
            raise BadInput(
                f"it uses {node.domain:.40} {node.op_type:.40}. Export it with standard ONNX "
                "operators only, and no loops."
            )
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = _tensors(model)
    if any(tensor.external_data or tensor.data_location for tensor in tensors):
        raise ValueError("a tensor's data is nowhere")
    sparse = any(a.HasField("sparse_tensor") or a.sparse_tensors for a in attributes)
    if sparse or any(graph.sparse_initializer for graph in graphs(model.graph)):
        raise BadInput("it holds sparse tensors. Export it with dense weights.")
    parameters = sum(
        math.prod(tensor.dims) for tensor in tensors if tensor.data_type in FLOATS and tensor.dims
    )
    check_parameters(parameters)
    onnx.checker.check_model(model)
    for tensor in model.graph.initializer:
        if tensor.data_type in FLOATS and tensor.dims:  # a scalar may be Clip's infinite bound
            as_float32(tensor.name, numpy_helper.to_array(tensor))
    return parameters


def _uses_batch_statistics(node: NodeProto) -> bool:
    """Before opset 14, only its further outputs mark a batch norm as training."""
    training = any(one.name == "training_mode" and one.i for one in node.attribute)
    return node.op_type == "BatchNormalization" and (training or len(node.output) > 1)


def check_sizes(model: ModelProto) -> None:
    """Refuses a small graph that would make an enormous tensor."""
    for value in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
        if math.prod(size or 1 for size in dimensions(value)) > MAX_PARAMETERS:
            raise BadInput(f"its tensor {value.name:.80} has over {MAX_PARAMETERS:,} entries.")


def _scales_pixels(graph: GraphProto, name: str) -> bool:
    """Whether the input is divided by about 255 before anything is learned from it."""
    constants: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
    scales = {name: 1.0}  # of each tensor that is still the input, but for its scale
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Cast", "CastLike", "Identity") and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type in _KEEP_SCALE and node.input[0] in scales:
            scales[node.output[0]] = scales[node.input[0]]
        elif node.op_type in ("Div", "Mul"):
            x, factor = sorted(node.input, key=constants.__contains__)
            if x in scales and factor in constants:
                sizes = abs(numpy_helper.to_array(constants[factor]).astype(float)) + 1e-30
                gains = sizes if node.op_type == "Mul" else 1 / sizes
                scales[node.output[0]] = scales[x] * gains.max()
    return min(scales.values()) <= 0.01
