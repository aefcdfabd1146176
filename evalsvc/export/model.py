"""An agent as one ONNX model with outputs `q`, `value` and `advantage`."""

import hashlib
from dataclasses import dataclass

from evalsvc.export.builder import Builder
from evalsvc.export.graph import NetworkWriter, add_derived_value
from evalsvc.spec.agent import Agent, OnnxGraph, Weights
from evalsvc.spec.network import Head
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import ModelInfo, Precision
from evalsvc.system.errors import BadInput


@dataclass(frozen=True, slots=True)
class Model:
    serialized: bytes
    head: Head
    value_derived: bool
    noise_size: int
    """The width of the `noise` input; 0 where there is none."""

    def info(self, precision: Precision) -> ModelInfo:
        return ModelInfo(
            sha256=hashlib.sha256(self.serialized).hexdigest(),
            size_bytes=len(self.serialized),
            precision=precision,
            head=self.head,
            value_derived=self.value_derived,
        )


def noise_size_of(serialized: bytes) -> int:
    inputs = Builder(serialized).model.graph.input
    return sum(i.type.tensor_type.shape.dim[1].dim_value for i in inputs if i.name == "noise")


def export_model(agent: Agent, protocol: Protocol) -> Model:
    """In fp32. The same weights give the same bytes."""
    body = agent.body
    noise_size = body.network.noise_size if protocol.noisy and isinstance(body, Weights) else 0
    if isinstance(body, Weights):
        graph = NetworkWriter(body, noisy=noise_size > 0).write()
        graph.annotate("evalsvc.head", body.network.head.model_dump_json())
    elif isinstance(body, OnnxGraph):
        graph, noise_size = Builder(body.serialized), noise_size_of(body.serialized)
    else:
        from evalsvc.export.foreign import module_to_onnx

        graph = Builder(module_to_onnx(body))
    outputs = {output.name for output in graph.model.graph.output}
    if "value" not in outputs:
        add_derived_value(graph, "q", agent.actions)
    head = Head()
    if "distribution" in outputs:
        head = Head.model_validate_json(graph.annotation("evalsvc.head") or "")
    if protocol.noisy and not noise_size:
        raise BadInput(
            "--noisy needs a network with noisy layers, and this has none. Leave it out."
        )
    if protocol.risk and head.kind == "scalar":
        raise BadInput(
            f"--risk {protocol.risk} needs a distributional agent (C51, QR-DQN or IQN), "
            "and this one predicts only a mean. Leave it out."
        )
    return Model(graph.serialize(), head, "raw_advantage" not in outputs, noise_size)


def with_metadata(model: Model, agent: Agent, protocol: Protocol) -> bytes:
    """The model as a file that describes itself."""
    graph = Builder(model.serialized)
    graph.annotate("evalsvc.protocol", protocol.model_dump_json())
    graph.annotate("evalsvc.training", agent.training.model_dump_json())
    graph.annotate("evalsvc.checkpoint_id", agent.checkpoint.checkpoint_id)
    return graph.serialize()
