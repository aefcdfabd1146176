"""Writes a described network as an ONNX graph.

It shares no code with the torch module, so parity between the two is a real check; and it takes
milliseconds, where torch's exporter takes seconds.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from evalsvc.export.builder import Builder
from evalsvc.export.layers import LayerWriter
from evalsvc.export.proto import TensorProto
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Layer, Observation, Part, RewardInput, encoder_name, skipped_from


def scale_input(
    graph: Builder, x: str, spec: Observation, encode: Callable[[str, str], str] = lambda _, x: x
) -> str:
    """From the observation as the game gives it to the first layer's input."""
    if spec.one_hot:
        return _one_hot(graph, x, spec.one_hot, spec.first)
    if spec.parts:
        each = [scale_input(graph, _values_of(graph, x, part), part.seen) for part in spec.parts]
        encoded = [encode(encoder_name(number), one) for number, one in enumerate(each)]
        x = graph.op("Concat", *(graph.op("Flatten", one) for one in encoded), axis=1)
    if spec.dtype != "float32":
        x = graph.op("Cast", x, to=TensorProto.FLOAT)
    if spec.offset != (0.0,):
        x = graph.op("Sub", x, graph.constant(spec.offset))
    if spec.divisor != (1.0,):
        x = graph.op("Div", x, graph.constant(spec.divisor))
    if spec.clip is not None:
        x = graph.op("Clip", x, graph.constant(-spec.clip), graph.constant(spec.clip))
    return graph.op("Transpose", x, perm=(0, 3, 1, 2)) if spec.channels_last else x


def _values_of(graph: Builder, packed: str, part: Part) -> str:
    x = graph.columns(packed, part.columns.start, part.columns.stop)
    if not part.choices:
        return graph.reshape(x, *part.seen.shape or (1,))
    entries, codes = part.one_hot_columns()
    x = graph.op("Gather", x, graph.integers(*entries), axis=1)
    return graph.op("Cast", graph.op("Equal", x, graph.constant(codes)), to=TensorProto.FLOAT)


def _one_hot(graph: Builder, index: str, size: int, first: int = 0) -> str:
    choices = graph.integers(*range(first, first + size))
    return graph.op(
        "Cast", graph.op("Equal", graph.reshape(index, 1), choices), to=TensorProto.FLOAT
    )


def squashed_reward(graph: Builder, how: RewardInput, reward: str = "previous_reward") -> str:
    if how == "clip":
        return graph.op("Clip", reward, graph.constant(-1), graph.constant(1))
    return reward if how == "raw" else graph.op(how.title(), reward)


def add_derived_value(graph: Builder, q: str, actions: int) -> None:
    """Without a value stream of its own, a network's V is the mean of its Q."""
    value = graph.mean_of_last(q, actions)
    graph.output("value", value, (1,))
    graph.output("advantage", graph.op("Sub", q, value), (actions,))


def add_policy(graph: Builder, logits: str, actions: int) -> None:
    graph.output("logits", logits, (actions,))
    graph.output("policy", graph.op("Softmax", logits, axis=-1), (actions,))
    graph.annotate("evalsvc.kind", "actor_critic")


def unrescaled(graph: Builder, x: str, eps: float) -> str:
    """The inverse of value rescaling, as u (|u| + 2): in this form nothing cancels."""
    op, number, b = graph.op, graph.constant, 1 + 2 * eps
    root = op("Sqrt", op("Add", op("Mul", op("Abs", x), number(4 * eps)), number(b * b)))
    u = op("Div", op("Add", x, x), op("Add", root, number(b)))
    return op("Mul", u, op("Add", op("Abs", u), number(2)))


class NetworkWriter(LayerWriter):
    """Each layer's output tensor is named after the layer: `torso.0` and so on."""

    def __init__(self, weights: Weights, *, noisy: bool) -> None:
        super().__init__(weights.arrays)
        self._spec, self._noisy = weights.network, noisy
        self._next_memories: list[str] = []

    def write(self) -> Builder:
        graph, spec = self._graph, self._spec
        x = graph.input("observation", spec.observation.dtype, spec.observation.shape)
        noise = graph.input("noise", "float32", (spec.noise_size,)) if self._noisy else None
        if spec.memory_size:
            graph.input("memory", "float32", (spec.memory_size,))
        if spec.takes_previous:
            graph.input("previous_action", "int64", ())
            graph.input("previous_reward", "float32", (1,))
        x = scale_input(graph, x, spec.observation, partial(self._through, noise=noise))
        x = self._through("torso", x, noise)
        if spec.head.kind == "implicit":
            x = self._once_per_tau(x, math.prod(spec.feature_shape), self._tau_embedding())
            ones = np.ones((spec.head.atoms, 1))
            noise = noise and self._once_per_tau(noise, spec.noise_size, ones)
        outputs = self._through("q_stream", x, noise)
        value = self._through("value_stream", x, noise) if spec.value_stream else None
        if spec.head.kind == "policy":
            add_policy(graph, outputs, spec.actions)
            if value:
                graph.output(
                    "value", graph.op("Mul", value, graph.constant(spec.head.reward_scale)), (1,)
                )
        elif spec.head.kind == "scalar":
            self._scalar_head(value, outputs)
        else:
            self._distributional_head(value, outputs)
        if spec.memory_size:
            memory = graph.op("Concat", *self._next_memories, axis=1)
            graph.output("next_memory", memory, (spec.memory_size,))
        return graph

    def _scalar_head(self, value: str | None, outputs: str) -> None:
        graph, actions = self._graph, self._spec.actions
        if eps := self._spec.head.value_rescaling:  # the streams' own V and A are not in reward
            rescaled = graph.op("Add", value, self._centred(outputs)) if value else outputs
            value, outputs = None, unrescaled(graph, rescaled, eps)
        if value is None:
            graph.output("q", outputs, (actions,))
            add_derived_value(graph, outputs, actions)
            return
        advantage = self._centred(outputs)
        graph.output("q", graph.op("Add", value, advantage), (actions,))
        graph.output("value", value, (1,))
        graph.output("advantage", advantage, (actions,))
        graph.output("raw_advantage", outputs, (actions,))

    def _distributional_head(self, value: str | None, outputs: str) -> None:
        graph, head, actions = self._graph, self._spec.head, self._spec.actions

        def swapped(tensor: str) -> str:
            return graph.op("Transpose", tensor, perm=(0, 2, 1))

        if head.kind == "implicit":
            by_atom = graph.reshape(outputs, head.atoms, actions)
        else:
            by_atom = swapped(graph.reshape(outputs, actions, head.atoms))
        if value is not None:
            by_atom = graph.op("Add", graph.reshape(value, head.atoms, 1), self._centred(by_atom))
        distribution = swapped(by_atom)
        if head.kind == "categorical":
            distribution = graph.op("Softmax", distribution, axis=-1)
            q = graph.op("MatMul", distribution, graph.constant(np.array(head.support)[:, None]))
        else:
            q = graph.mean_of_last(distribution, head.atoms)
        q = graph.reshape(q, actions)
        graph.output("q", q, (actions,))
        add_derived_value(graph, q, actions)
        graph.output("distribution", distribution, (actions, head.atoms))

    def _centred(self, advantage: str) -> str:
        graph = self._graph
        if self._spec.centring == "none":
            return advantage
        if self._spec.centring == "max":
            return graph.op("Sub", advantage, graph.op("ReduceMax", advantage, graph.integers(-1)))
        return graph.op("Sub", advantage, graph.mean_of_last(advantage, self._spec.actions))

    def _tau_embedding(self) -> np.ndarray:
        head = self._spec.head
        cosines = np.cos(np.pi * np.outer(head.taus, np.arange(1, head.cosines + 1)))
        weight, bias = self._arrays["embedding.weight"], self._arrays["embedding.bias"]
        return np.asarray(np.maximum(cosines @ weight.T + bias, 0))

    def _once_per_tau(self, x: str, width: int, factors: np.ndarray) -> str:
        """[B, width] times [N, width], as B * N rows."""
        graph = self._graph
        product = graph.op("Mul", graph.reshape(x, 1, width), graph.constant(factors))
        return graph.reshape(product, width)

    def _through(self, part: str, x: str, noise: str | None) -> str:
        flat = part.endswith("stream") and self._spec.head.kind == "implicit"
        unactivated: dict[str, str] = {}
        for prefix, layer, shape in self._spec.layers():
            if prefix.startswith(part):
                if not (layer.kernel or flat or len(shape) == 1):
                    x = self._graph.op("Flatten", x)
                y = (
                    self._cell(prefix, layer, x)
                    if layer.cell
                    else self._linear(prefix, layer, x, noise)
                )
                y = self._pooled(layer, self._normalised(prefix, layer, y))
                if layer.skip:
                    y = self._graph.op("Add", y, unactivated[skipped_from(prefix)])
                unactivated[prefix] = y
                x = self._graph.op("Identity", self._activated(prefix, layer, y), name=prefix)
        return x

    def _linear(self, prefix: str, layer: Layer, x: str, noise: str | None) -> str:
        graph, y = self._graph, self._mapped(prefix, layer, x)
        if noise is None or not layer.noisy:
            return y
        before, after = (
            graph.columns(noise, where.start, where.stop)
            for where in self._spec.noise_slices()[prefix]
        )
        sigmas = self._own(prefix, "weight_sigma", "bias_sigma")
        spread = graph.op("Gemm", graph.op("Mul", x, before), *sigmas, transB=1)
        return graph.op("Add", y, graph.op("Mul", after, spread))

    def _cell(self, prefix: str, layer: Layer, x: str) -> str:
        """One step, from plain operators, so that it batches and quantises as any layer does."""
        graph, op, units = self._graph, self._graph.op, layer.units
        if layer.takes_previous:
            action = _one_hot(graph, "previous_action", self._spec.actions)
            x = op("Concat", x, action, squashed_reward(graph, layer.previous_reward), axis=1)

        def part(tensor: str, index: int, start: int = 0) -> str:
            return graph.columns(tensor, start + index * units, start + (index + 1) * units)

        start = self._spec.memory_slices()[prefix].start
        y = part("memory", 0, start)
        from_input = op("Gemm", x, *self._own(prefix, "weight", "bias"), transB=1)
        from_memory = op("Gemm", y, *self._own(prefix, "weight_hh", "bias_hh"), transB=1)
        gates = op("Add", from_input, from_memory)
        first, second = (op("Sigmoid", part(gates, index)) for index in (0, 1))
        if layer.cell == "gru":  # its gates are reset and update
            new = op("Tanh", op("Add", part(from_input, 2), op("Mul", first, part(from_memory, 2))))
            y = op("Add", new, op("Mul", second, op("Sub", y, new)))
            self._next_memories.append(y)
        else:  # its gates are input, forget, candidate and output
            kept = op("Mul", second, part("memory", 1, start))
            cell_state = op("Add", kept, op("Mul", first, op("Tanh", part(gates, 2))))
            y = op("Mul", op("Sigmoid", part(gates, 3)), op("Tanh", cell_state))
            self._next_memories += [y, cell_state]
        return y
