"""Writes one arm of NGU or Agent57 as a model of two ONNX graphs.

The main graph gives Q. The novelty graph gives what the policy makes the intrinsic reward from.
"""

import numpy as np

from evalsvc.export.builder import Builder
from evalsvc.export.graph import NetworkWriter, add_derived_value, unrescaled
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Head, Layer, Network
from evalsvc.spec.ngu import EMBEDDING_SIZE, MAX_MODULATOR, NOVELTY_GRAPH, RND_SIZE, NguNetwork
from evalsvc.spec.signature import Arrays


def write_ngu(spec: NguNetwork, arrays: Arrays) -> Builder:
    graph = _q_graph(spec, arrays)
    graph.attach(NOVELTY_GRAPH, _novelty_graph(spec, arrays))
    graph.annotate("evalsvc.kind", "ngu")
    return graph


class ArmWriter(NetworkWriter):
    """One Q network, whose LSTM is also told the previous intrinsic reward and the arm."""

    def _cell(self, prefix: str, layer: Layer, x: str) -> str:
        graph, spec, reward = self._graph, self._spec, "previous_intrinsic_reward"
        assert isinstance(spec, NguNetwork)
        zeros = graph.op("Mul", reward, graph.constant(0))  # one for each row
        arm = graph.op("Add", zeros, graph.constant(np.arange(len(spec.arms)) == spec.arm))
        return super()._cell(prefix, layer, graph.op("Concat", x, reward, arm, axis=1))


def _q_graph(spec: NguNetwork, arrays: Arrays) -> Builder:
    graph, actions = Builder(), spec.actions
    graph.input("observation", spec.observation.dtype, spec.observation.shape)
    graph.input("memory", "float32", (spec.memory_size,))
    graph.input("previous_action", "int64", ())
    for name in ("previous_reward", "previous_intrinsic_reward"):
        graph.input(name, "float32", (1,))
    single = spec.model_copy(update={"head": Head(), "mix": None})  # its Q stays rescaled
    raw, memories, size = [], [], single.memory_size
    for index, part in enumerate(("", "intrinsic.") if spec.mix else ("",)):
        network = ArmWriter(_weights(single, arrays, part), noisy=False).write()
        memory = graph.columns("memory", index * size, (index + 1) * size)
        outputs = _inline(graph, network, part, memory=memory)
        raw.append(outputs["q"])
        memories.append(outputs["next_memory"])
    eps = spec.head.value_rescaling
    for name, output in zip(("q", "intrinsic_q"), raw, strict=False):
        graph.output(name, unrescaled(graph, output, eps) if eps else output, (actions,))
    add_derived_value(graph, "q", actions)
    if spec.mix and (beta := spec.arms[spec.arm].beta):
        mixed = graph.op("Add", raw[0], graph.op("Mul", raw[1], graph.constant(beta)))
        graph.output("mixed_q", mixed, (actions,))
    graph.output("next_memory", graph.op("Concat", *memories, axis=1), (spec.memory_size,))
    return graph


def _novelty_graph(spec: NguNetwork, arrays: Arrays) -> Builder:
    graph, frozen = Builder(), spec.statistics
    op, number = graph.op, graph.constant
    graph.input("observation", spec.observation.dtype, spec.observation.shape)
    found = {}
    for name, part in spec.parts().items():
        network = NetworkWriter(_weights(part, arrays, f"{name}."), noisy=False).write()
        found[name] = _inline(graph, network, f"{name}.")["q"]
    if spec.episodic:
        embedding = op("Div", found["embedder"], number(frozen.mean_distance**0.5))
        graph.output("embedding", embedding, (EMBEDDING_SIZE,))
    if spec.rnd:
        miss = op("Sub", found["rnd_predictor"], found["rnd_target"])
        error = op("MatMul", op("Mul", miss, miss), number(np.ones((RND_SIZE, 1))))
        surprise = op("Div", op("Sub", error, number(frozen.error_mean)), number(frozen.error_std))
        alpha = op("Clip", op("Add", surprise, number(1)), number(1), number(MAX_MODULATOR))
    else:
        alpha = op("Add", op("Mul", graph.columns(found["embedder"], 0, 1), number(0)), number(1))
    graph.output("modulator", op("Mul", alpha, number(spec.intrinsic_scale)), (1,))
    return graph


def _weights(network: Network, arrays: Arrays, prefix: str) -> Weights:
    own = {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}
    return Weights(network, own)


def _inline(graph: Builder, part: Builder, prefix: str, **inputs: str) -> dict[str, str]:
    """Copies `part` in, reading `inputs` in place of its own, and gives its outputs' new names.

    With no prefix, its layers keep their names, by which diagnostics find them.
    """
    source, target = part.model.graph, graph.model.graph
    made = [one.name for one in source.initializer] + [node.output[0] for node in source.node]
    names = inputs | {
        name: prefix + name if "." in name else f"{prefix}network/{name}" for name in made
    }
    for initializer in source.initializer:
        initializer.name = names[initializer.name]
    for node in source.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.name = node.output[0] = names[node.output[0]]
    target.initializer.extend(source.initializer)
    target.node.extend(source.node)
    return {port.name: names[port.name] for port in source.output}
