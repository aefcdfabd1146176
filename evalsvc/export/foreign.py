"""Export and reference for networks that evalsvc cannot describe: modules and ONNX graphs."""

import io
import re
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from evalsvc.export.builder import Builder
from evalsvc.export.graph import add_policy
from evalsvc.export.proto import ModelProto, TensorProto
from evalsvc.spec.agent import OnnxGraph, UserModule
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.signature import Arrays, concatenate, split
from evalsvc.system.errors import BadInput

TRACED_OPSET = 20
_INTEGER_OPERATOR = re.compile("[Qq]uantize|QLinear|Integer")


def module_to_onnx(body: UserModule) -> bytes:
    """A graph with input `observation` and our outputs. Parity shows whether tracing was true."""
    import torch

    from evalsvc.networks.user import ScaledModule, example_inputs, users_code

    file = io.BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # a failure prints the whole graph
    with users_code("Exporting the module"), warnings.catch_warnings(action="ignore"):
        # The tracing exporter is several times faster than dynamo's and takes more kinds of code.
        torch.onnx.export(
            ScaledModule(body, torch.float32),
            (example_inputs(body.observation)[0],),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=TRACED_OPSET,
            input_names=["observation"],
            output_names=["q"],
            dynamic_axes={"observation": {0: "batch"}, "q": {0: "batch"}},
        )
    if body.gives == "q":
        return _with_plain_names(file.getvalue(), body.actions, ("value", "advantage"))
    graph = Builder(
        _with_plain_names(file.getvalue(), body.actions, ("q", "value", "logits", "policy"))
    )
    del graph.model.graph.output[:]
    add_policy(graph, graph.columns("module/q", 0, body.actions), body.actions)
    if body.reward_scale:
        graph.output("value", graph.columns("module/q", body.actions, body.actions + 1), (1,))
    return graph.serialize()


def _with_plain_names(serialized: bytes, actions: int, ours: tuple[str, ...]) -> bytes:
    """Frees the names of the outputs that export adds, and fixes the width of `q`."""
    model = ModelProto.FromString(serialized)
    graph, taken = model.graph, {name: f"module/{name}" for name in ours}
    del graph.value_info[:]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [taken.get(name, name) for name in names]
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = actions
    return bytes(model.SerializeToString(deterministic=True))


def stored_precision(serialized: bytes) -> Precision:
    """The lowest precision of a graph's weights, whatever `--precision` says."""
    graph = Builder(serialized).model.graph
    if any(_INTEGER_OPERATOR.search(node.op_type) for node in graph.node):
        return "int8"
    constants = (one.t for node in graph.node for one in node.attribute if one.name == "value")
    matrices = (tensor for tensor in (*graph.initializer, *constants) if len(tensor.dims) > 1)
    return "fp16" if any(x.data_type == TensorProto.FLOAT16 for x in matrices) else "fp32"


def module_outputs(body: UserModule, inputs: Arrays) -> Arrays:
    """In float64, one state at a time, since much code is right only at batch size 1."""
    import torch

    from evalsvc.networks.user import InFloat64, ScaledModule, users_code

    module = ScaledModule(body, torch.float64)
    batches = [torch.tensor(row["observation"]) for row in split(inputs, 1)]
    with users_code("In float64, the module"), torch.no_grad(), InFloat64():
        rows = np.concatenate([module(batch).numpy() for batch in batches])
    outputs = {"q" if body.gives == "q" else "logits": rows[:, : body.actions]}
    return outputs | {"value": rows[:, -1:]} if body.reward_scale else outputs


def onnx_outputs(body: OnnxGraph) -> Callable[[Arrays], Arrays]:
    """The graph as ONNX's own evaluator runs it, one state at a time."""
    from onnx.reference import ReferenceEvaluator

    signature = Builder(body.serialized).signature()
    names = list(signature.outputs)
    evaluator: Any = cache(lambda: ReferenceEvaluator(ModelProto.FromString(body.serialized)))

    def outputs(inputs: Arrays) -> Arrays:
        try:
            with np.errstate(all="ignore"):
                rows = [evaluator().run(names, signature.completed(x)) for x in split(inputs, 1)]
        except Exception as error:
            raise BadInput(
                f"ONNX's own evaluator cannot run the graph ({type(error).__name__}: "
                f"{error!s:.200}). Check --env, or export it again."
            ) from error
        return concatenate([dict(zip(names, row, strict=True)) for row in rows])

    return outputs
