"""An agent as one ONNX model, and what that model says of itself."""

import hashlib
import math

from evalsvc.export.builder import Builder
from evalsvc.export.graph import NetworkWriter, add_derived_value
from evalsvc.export.muzero import state_search, write_muzero
from evalsvc.export.ngu import write_ngu
from evalsvc.spec.agent import Agent, OnnxGraph, UserFunction, Weights
from evalsvc.spec.muzero import MuZeroWeights
from evalsvc.spec.ngu import NguNetwork
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import ModelInfo, Precision
from evalsvc.system.errors import BadInput


class ExportedModel:
    def __init__(self, serialized: bytes) -> None:
        self.serialized, builder = serialized, Builder(serialized)
        self._graph, self.signature = builder.model.graph, builder.signature()

    def info(self, precision: Precision) -> ModelInfo:
        outputs = self.signature.outputs
        return ModelInfo(
            sha256=hashlib.sha256(self.serialized).hexdigest(),
            size_bytes=len(self.serialized),
            precision=precision,
            head=self.signature.head,
            value_derived="q" in outputs and "raw_advantage" not in outputs,
            kind=self.signature.kind,
            recurrent="memory" in self.signature.inputs,
            search=self.signature.search,
        )

    def multiply_adds(self) -> int:
        """For one state, roughly: padding is ignored, and the layers are taken as one chain."""
        sizes = {
            one.name: math.prod(one.dims) for one in self._graph.initializer if len(one.dims) > 1
        }
        shapes = [port.shape for port in self.signature.inputs.values() if len(port.shape) == 3]
        positions = max((math.prod(shape) / min(shape) for shape in shapes), default=1)
        head, total = self.signature.head, 0.0
        for node in self._graph.node:
            strides = [one.ints for one in node.attribute if one.name == "strides"]
            positions /= math.prod(strides[0]) if strides else 1
            weights = sum(sizes.get(name, 0) for name in node.input)
            if node.op_type == "DequantizeLinear":
                sizes[node.output[0]] = weights
            elif "Conv" in node.op_type:
                total += weights * positions
            elif "Gemm" in node.op_type or "MatMul" in node.op_type:
                total += weights * (head.atoms if head.kind == "implicit" else 1)
        return round(total)


def export_model(agent: Agent, protocol: Protocol) -> ExportedModel:
    """In fp32. The same weights give the same bytes."""
    body = agent.body
    if isinstance(body, Weights) and isinstance(body.network, NguNetwork):
        graph = write_ngu(body.network, body.arrays)
    elif isinstance(body, Weights):
        graph = NetworkWriter(body, noisy=protocol.noisy and body.network.noise_size > 0).write()
        graph.annotate("evalsvc.head", body.network.head.model_dump_json())
    elif isinstance(body, MuZeroWeights):
        graph = write_muzero(body, agent.training.gamma)
    elif isinstance(body, UserFunction):
        graph = _naming_function(body, agent.checkpoint.checkpoint_id)
    elif isinstance(body, OnnxGraph):
        graph = Builder(body.serialized)
        if search := graph.signature().search:  # --gamma goes over an exported planner's
            state_search(graph, search.model_copy(update={"gamma": agent.training.gamma}))
    else:
        from evalsvc.export.foreign import module_to_onnx

        graph = Builder(module_to_onnx(body))
    if {output.name for output in graph.model.graph.output} & {"q", "value"} == {"q"}:
        add_derived_value(graph, "q", agent.actions)
    model = ExportedModel(graph.serialize())
    if protocol.noisy and "noise" not in model.signature.inputs:
        raise BadInput(
            "--noisy needs a network with noisy layers, and this has none. Leave it out."
        )
    if protocol.sample and "policy" not in model.signature.outputs:
        raise BadInput(
            "--sample draws from a policy, and this agent has only Q. Leave it out, or add "
            "randomness with --epsilon."
        )
    if protocol.risk and "distribution" not in model.signature.outputs:
        raise BadInput(
            f"--risk {protocol.risk} needs a distributional agent (C51, QR-DQN or IQN), "
            "and this is not one. Leave it out."
        )
    return model


def _naming_function(body: UserFunction, content_hash: str) -> Builder:
    """Never run: it gives the function a signature, and a hash that follows its code."""
    graph = Builder()
    graph.input("observation", body.observation.dtype, body.observation.shape)
    graph.output("policy", graph.constant([[0] * body.actions]), (body.actions,))
    graph.annotate("evalsvc.kind", "function")
    graph.annotate("evalsvc.code", content_hash)
    return graph


def with_metadata(model: ExportedModel, agent: Agent, protocol: Protocol) -> bytes:
    """The model as a file that describes itself."""
    if isinstance(agent.body, UserFunction):
        raise BadInput(f"{agent.checkpoint.path} is a function, with no network to export.")
    graph = Builder(model.serialized)
    graph.annotate("evalsvc.protocol", protocol.model_dump_json())
    graph.annotate("evalsvc.training", agent.training.model_dump_json())
    graph.annotate("evalsvc.checkpoint_id", agent.checkpoint.checkpoint_id)
    return graph.serialize()
