"""Lists a file's layers, with no need of an environment."""

import math
from collections.abc import Iterator

from evalsvc.checkpoints.contents import Contents, OnnxModel
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import FoundLayer, find_parts
from evalsvc.checkpoints.structure.state import flatten, online_state
from evalsvc.spec.agent import Described
from evalsvc.spec.results.inspection import InspectedLayer
from evalsvc.system.errors import BadInput


def outline(contents: Contents, reading: Reading) -> tuple[InspectedLayer, ...]:
    body = contents.body
    if isinstance(body, OnnxModel):
        return tuple(_onnx_layers(body))
    if contents.format == "q-table" and isinstance(body, dict):
        return tuple(_row("table", "array", table.shape) for table in body.values())
    tree = body.arrays if isinstance(body, Described) else body
    try:
        parts = find_parts(online_state(tree, reading))
    except BadInput:  # someone who must write a spec or a module needs to see the arrays
        if not (arrays := flatten(tree).arrays):
            raise
        return tuple(_row(name, "array", array.shape) for name, array in arrays.items())
    rows = [row for layer in parts.layers for row in _rows(layer)]
    return (*rows, *(_row(name, "array", x.shape, 0) for name, x in parts.strays.items()))


def _row(name: str, kind: str, shape: tuple[int, ...], size: int | None = None) -> InspectedLayer:
    parameters = math.prod(shape) if size is None else size
    return InspectedLayer(name=name, kind=kind, shape=shape, parameters=parameters)


def _rows(layer: FoundLayer) -> Iterator[InspectedLayer]:
    kind = "conv" if layer.is_conv else "noisy" if "weight_sigma" in layer.arrays else "dense"
    yield _row(layer.name, layer.cell or kind, layer.shape, layer.parameters)
    if norm := layer.norm:
        kind = "batch norm" if "running_mean" in norm.arrays else "layer norm"
        yield _row(norm.name, kind, norm.shape, norm.parameters)


def _onnx_layers(model: OnnxModel) -> Iterator[InspectedLayer]:
    from evalsvc.checkpoints.graphs.onnx_file import inputs
    from evalsvc.checkpoints.graphs.onnx_ports import FLOATS, dimensions

    graph = model.proto.graph
    weights = {x.name: tuple(x.dims) for x in graph.initializer if x.dims and x.data_type in FLOATS}
    for port in inputs(model.proto):
        yield _row(port.name, "input", tuple(size or -1 for size in dimensions(port)), 0)
    for node in graph.node:
        if shapes := [weights.pop(name) for name in node.input if name in weights]:
            yield _row(
                node.name or node.output[0], node.op_type, shapes[0], sum(map(math.prod, shapes))
            )
    for port in graph.output:
        yield _row(port.name, "output", tuple(size or -1 for size in dimensions(port)), 0)
