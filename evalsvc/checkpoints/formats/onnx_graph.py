"""Wraps someone's ONNX graph to take observations as the game gives them, and to output `q`."""

import logging
import re
from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto

from evalsvc.checkpoints.contents import OnnxModel
from evalsvc.checkpoints.formats.onnx_file import (
    FLOATS,
    KEEP_VALUES,
    check_sizes,
    dimensions,
    graphs,
    inputs,
)
from evalsvc.checkpoints.limits import MAX_ONNX_BATCH
from evalsvc.checkpoints.observation import scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.names import listed
from evalsvc.export.builder import Builder
from evalsvc.export.foreign import reference_q
from evalsvc.export.graph import scale_input
from evalsvc.spec.agent import OnnxGraph
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation, Shape
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

_PREFIX = "file/"
_NOT_Q = ("Softmax", "LogSoftmax", "ArgMax")
_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4


def wrap_onnx(file: OnnxModel, env: EnvInfo, reading: Reading) -> OnnxGraph:
    actions, port = len(env.action_names), inputs(file.proto)[0]
    if file.own:
        _permutation(port, env.observation.shape, reading)
        _q_output(file.proto, actions, reading.model_copy(update={"output": "q"}))
        serialized = file.proto.SerializeToString(deterministic=True)
        return _tried(OnnxGraph(serialized, env.observation, actions))
    observation = scaled_observation(env, reading, self_scaling=file.takes_raw)
    sizes = dimensions(port)
    batch = (sizes[0] or 1) if len(sizes) > len(observation.network_shape) else 1

    def wrapped(copies: int) -> OnnxGraph:
        serialized = _wrapped(file.proto, observation, actions, reading, copies)
        return _tried(OnnxGraph(serialized, observation, actions))

    # A graph traced on a batch of 32 declares 32, but needs it only if it reshapes by that number.
    if batch > 1:
        with suppress(BadInput):
            return wrapped(1)
    if batch > MAX_ONNX_BATCH:
        raise BadInput(f"it does not run one state, and declares {batch:,}. Export it at batch 1.")
    graph = wrapped(batch)
    if batch > 1:
        log.warning("Its graph needs batches of %d, which is slow. Export it at batch 1.", batch)
    return graph


def _tried(graph: OnnxGraph) -> OnnxGraph:
    """Declared shapes may be free or false, so the graph has to show that it works."""
    check_sizes(ModelProto.FromString(graph.serialized))
    q = reference_q(
        graph,
        {
            "observation": np.full(
                (1, *graph.observation.shape), graph.observation.first, graph.observation.dtype
            )
        },
    )
    if q.shape != (1, graph.actions):
        raise BadInput(
            f"it gives {q.size} values a state, for {graph.actions} actions. Check --env."
        )
    return graph


def _wrapped(
    model: ModelProto, observation: Observation, actions: int, reading: Reading, copies: int
) -> bytes:
    """With several `copies`, it takes one state and repeats it to fill the file's batch."""
    port = inputs(model)[0]
    element = port.type.tensor_type.elem_type
    if observation.one_hot and element not in FLOATS:
        observation = observation.model_copy(update={"one_hot": None})
    elif element not in FLOATS and (observation.dtype == "float32" or observation.divisor != (1,)):
        raise BadInput(f"it takes integers, but {reading.env}'s scaled observations are not.")
    shape = observation.network_shape
    permutation, output = _permutation(port, shape, reading), _q_output(model, actions, reading)

    graph = Builder(model.SerializeToString())
    body = graph.model.graph
    graph.model.ir_version = max(model.ir_version, _FIRST_IR_WITHOUT_WEIGHT_INPUTS)
    del body.input[:], body.output[:], body.value_info[:], graph.model.metadata_props[:]
    _set_names_apart(graph.model)
    theirs = list(body.node)
    del body.node[:]

    x = scale_input(
        graph, graph.input("observation", observation.dtype, observation.shape), observation
    )
    if permutation:
        x = graph.op("Transpose", x, perm=[0, *(axis + 1 for axis in permutation)])
        shape = tuple(shape[axis] for axis in permutation)
    if len(dimensions(port)) == len(shape):  # exported without a batch axis
        x = graph.op("Reshape", x, graph.integers(*shape))
    elif _has_window(port, shape):
        shape = (1, *shape)
        x = graph.reshape(x, *shape)
    if copies > 1:
        x = graph.op("Expand", x, graph.integers(copies, *shape))
    graph.op("Cast", x, name=_PREFIX + port.name, to=element)
    body.node.extend(theirs)
    q = graph.op("Cast", _PREFIX + output, to=onnx.TensorProto.FLOAT)
    if copies > 1:
        q = graph.op("Gather", q, graph.integers(0))
    graph.output("q", graph.reshape(q, actions), (actions,))
    return graph.serialize()


def _set_names_apart(model: ModelProto) -> None:
    """So that none of the file's tensors is called `q`, `value` or `observation`."""
    for graph in graphs(model.graph):
        for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
            named.name = _PREFIX + named.name
        for node in graph.node:
            node.name = node.name and _PREFIX + node.name
            for names in (node.input, node.output):
                names[:] = [name and _PREFIX + name for name in names]


def _has_window(port: ValueInfoProto, shape: Shape) -> bool:
    """Whether it takes a window of one observation, as keras-rl's models do."""
    sizes = dimensions(port)
    return len(sizes) == len(shape) + 2 and sizes[1] == 1


def _permutation(port: ValueInfoProto, shape: Shape, reading: Reading) -> tuple[int, ...]:
    """How to reorder an observation's axes for the graph; empty to leave them."""
    sizes = dimensions(port)
    wanted = sizes[1:] if len(sizes) == len(shape) + 1 else sizes
    wanted = sizes[2:] if _has_window(port, shape) else wanted
    layouts: dict[str | None, tuple[int, ...]] = {reading.layout: ()}
    if len(shape) == 3:
        first = shape[0] <= shape[2]
        layouts = {"nchw": (), "nhwc": (1, 2, 0)} if first else {"nchw": (2, 0, 1), "nhwc": ()}
    fitting = [
        order
        for layout, order in layouts.items()
        if reading.layout in (None, layout)
        and len(wanted) == len(shape)
        and all(
            size in (None, shape[axis])
            for size, axis in zip(wanted, order or range(len(shape)), strict=True)
        )
    ]
    if len(fitting) > 1:
        raise Undecided(
            'its input fits both layouts. In a spec, set layout = "nchw" or "nhwc".',
            either("layout", *layouts),
        )
    if not fitting:
        raise BadInput(
            f"its input has shape {[size or '?' for size in sizes]}, but {reading.env} gives "
            f"{list(shape)}. Give the environment that it was trained on with --env."
        )
    return fitting[0]


def _q_output(model: ModelProto, actions: int, reading: Reading) -> str:
    ports = onnx.shape_inference.infer_shapes(model).graph.output
    makers: dict[str, str | None] = {}
    for node in model.graph.node:
        maker = makers.get(node.input[0]) if node.op_type in KEEP_VALUES else node.op_type
        makers |= dict.fromkeys(node.output, maker)
    fitting = [
        port.name
        for port in ports
        if reading.output in (None, port.name)
        and port.type.tensor_type.elem_type in FLOATS
        and set(dimensions(port)[1:-1]) <= {1}
        and dimensions(port)[-1:] in ([actions], [None], [])
        and makers.get(port.name) not in _NOT_Q
    ]
    named = [name for name in fitting if re.fullmatch(r"(?i)q(_?val(ue)?s?)?", name)]
    if len(named or fitting) == 1:
        return str((named or fitting)[0])
    if fitting:
        raise Undecided(
            f'any of {listed(fitting)} could be Q. In a spec, set output = "NAME".',
            either("output", *fitting),
        )
    found = [f"{port.name} {dimensions(port)} from {makers.get(port.name)}" for port in ports]
    raise BadInput(
        f"no output ({listed(found)}) holds one Q-value for each of {reading.env}'s {actions} "
        "actions. Check --env, or export the Q-values, not actions, probabilities or features."
    )
