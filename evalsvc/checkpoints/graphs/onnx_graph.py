"""Wraps someone's ONNX graph to take observations as the game gives them, with our names."""

import logging
import math
from contextlib import suppress

import numpy as np
import onnx
from onnx import ModelProto, ValueInfoProto

from evalsvc.checkpoints.contents import OnnxModel
from evalsvc.checkpoints.graphs.onnx_file import (
    check_sizes,
    graphs,
    inputs,
)
from evalsvc.checkpoints.graphs.onnx_ports import (
    FLOATS,
    dimensions,
    find_outputs,
    input_roles,
    next_memories,
)
from evalsvc.checkpoints.limits import MAX_ONNX_BATCH
from evalsvc.checkpoints.observation import scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.export.builder import Builder
from evalsvc.export.foreign import onnx_outputs
from evalsvc.export.graph import add_policy, scale_input, squashed_reward, unrescaled
from evalsvc.spec.agent import OnnxGraph
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation, Shape
from evalsvc.spec.signature import preferences
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

_PREFIX = "file/"
_FIRST_IR_WITHOUT_WEIGHT_INPUTS = 4


def wrap_onnx(file: OnnxModel, env: EnvInfo, reading: Reading) -> OnnxGraph:
    actions, port = len(env.action_names), input_roles(inputs(file.proto))[0][0]
    if file.own:
        _permutation(port, env.observation.shape, reading)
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
    state = np.full((1, *graph.observation.shape), graph.observation.first, graph.observation.dtype)
    q = preferences(onnx_outputs(graph)({"observation": state}))
    if q.shape != (1, graph.actions):
        raise BadInput(
            f"it gives {q.size} values a state, for {graph.actions} actions. Check --env."
        )
    return graph


def _wrapped(
    model: ModelProto, observation: Observation, actions: int, reading: Reading, copies: int
) -> bytes:
    """With several `copies`, it takes one state and repeats it to fill the file's batch."""
    (port, _), *others = input_roles(inputs(model))
    element = port.type.tensor_type.elem_type
    if observation.one_hot and element not in FLOATS:
        observation = observation.model_copy(update={"one_hot": None})
    elif element not in FLOATS and (observation.dtype == "float32" or observation.divisor != (1,)):
        raise BadInput(f"it takes integers, but {reading.env}'s scaled observations are not.")
    shape = observation.network_shape
    permutation = _permutation(port, shape, reading)
    inferred = onnx.shape_inference.infer_shapes(model).graph
    memories = [one for one, role in others if role == "memory"]
    renewed = next_memories(memories, inferred.output)
    outputs = find_outputs(inferred, renewed, actions, reading)
    if others and copies > 1:
        raise BadInput(
            f"it has several inputs and needs batches of {copies}. Export it at batch 1."
        )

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
    _feed(graph, others, observation, actions, reading)
    body.node.extend(theirs)

    def rows_of(name: str, width: int) -> str:
        floats = graph.op("Cast", _PREFIX + name, to=onnx.TensorProto.FLOAT)
        first = graph.op("Gather", floats, graph.integers(0)) if copies > 1 else floats
        return graph.reshape(first, width)

    preference = rows_of(outputs.preference, actions)
    if outputs.is_policy:
        add_policy(graph, preference, actions)
    else:
        eps = reading.value_rescaling
        graph.output("q", unrescaled(graph, preference, eps) if eps else preference, (actions,))
    if outputs.value:
        scale = graph.constant(reading.reward_scale or 1)
        graph.output("value", graph.op("Mul", rows_of(outputs.value, 1), scale), (1,))
    if memories:
        parts = []
        for memory, name in zip(memories, renewed, strict=True):
            if _layers_first(memory):
                graph.op("Transpose", _PREFIX + name, perm=(1, 0, 2), name=f"{_PREFIX}{name}/rows")
            parts.append(rows_of(name + "/rows" * _layers_first(memory), _width(memory)))
        graph.output(
            "next_memory", graph.op("Concat", *parts, axis=1), (sum(map(_width, memories)),)
        )
    if outputs.is_policy or _samples(graph):  # a Q-network's graph is kept whole, for its hash
        _prune(graph)
    if _samples(graph):
        raise BadInput("it draws random numbers (Multinomial). Export it in eval mode.")
    return graph.serialize()


def _feed(
    graph: Builder,
    ports: list[tuple[ValueInfoProto, str]],
    observation: Observation,
    actions: int,
    reading: Reading,
) -> None:
    """The file's other inputs. Masks bind outside it, and a memory begins as zeros anyway."""
    widths = [_width(port) for port, role in ports if role == "memory"]
    roles, start = {role for _, role in ports}, 0
    if roles & {"memory", "previous_action", "previous_reward"} and not widths:
        raise BadInput("it takes the previous action or reward, but no memory. Export it with one.")
    if widths:
        graph.input("memory", "float32", (sum(widths),))
    if "previous_action" in roles:
        graph.input("previous_action", "int64", ())
    if "previous_reward" in roles:
        graph.input("previous_reward", "float32", (1,))
    for port, role in ports:
        if role == "memory":
            x = graph.columns("memory", start, start := start + _width(port))
        elif role == "previous_reward":
            x = squashed_reward(graph, reading.previous_reward or "raw")
        elif role == "previous_action":
            choices = Observation(shape=(), dtype="int64", one_hot=actions)
            x = scale_input(graph, role, choices) if _width(port) > 1 else role
        else:
            seen = graph.op("Cast", "observation", to=onnx.TensorProto.FLOAT)
            column = graph.columns(graph.reshape(seen, math.prod(observation.shape)), 0, 1)
            filling = graph.constant(np.full((1, _width(port)), role == "mask"))
            x = graph.op("Add", graph.op("Mul", column, graph.constant(0)), filling)
        sizes = [size or 1 for size in dimensions(port)]
        if role == "memory" and _layers_first(port):
            x = graph.op("Transpose", graph.reshape(x, sizes[0], sizes[2]), perm=(1, 0, 2))
        elif sizes and (len(sizes) > 1 or sizes[0] == 1):
            x = graph.reshape(x, *sizes[1:])
        else:
            x = graph.op("Reshape", x, graph.constant(sizes, "int64"))
        graph.op("Cast", x, name=_PREFIX + port.name, to=port.type.tensor_type.elem_type)


def _width(port: ValueInfoProto) -> int:
    return math.prod(size or 1 for size in dimensions(port))


def _layers_first(memory: ValueInfoProto) -> bool:
    """Whether it is [layers, batch, units], as torch has it."""
    sizes = dimensions(memory)
    return len(sizes) == 3 and sizes[0] is not None and sizes[1] in (None, 1)


def _samples(graph: Builder) -> bool:
    nodes = (node for part in graphs(graph.model.graph) for node in part.node)
    return any(node.op_type == "Multinomial" for node in nodes)


def _prune(graph: Builder) -> None:
    """Drops the operators that no output needs, such as those that choose the action."""
    body = graph.model.graph
    needed = {output.name for output in body.output}
    for index in reversed(range(len(body.node))):
        node = body.node[index]
        if needed.isdisjoint(node.output):
            del body.node[index]
            continue
        inner = (part for one in node.attribute if one.HasField("g") for part in graphs(one.g))
        needed.update(node.input, *(step.input for part in inner for step in part.node))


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
    return len(sizes) == len(shape) + 2 and sizes[1] in (1, None)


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
