"""Writes a described MuZero network as one model of two ONNX graphs.

Both give a state's `latent`, `policy` and `value`. The main graph starts from an observation. The
dynamics graph starts from a `latent` and an `action`, and also gives the step's `reward`.
"""

import math

import numpy as np

from evalsvc.export.builder import Builder
from evalsvc.export.graph import add_policy, scale_input, unrescaled
from evalsvc.export.layers import LayerWriter
from evalsvc.spec.muzero import (
    DYNAMICS_GRAPH,
    RESCALING_EPS,
    SMALLEST_RANGE,
    MuZeroLayer,
    MuZeroWeights,
)
from evalsvc.spec.network import Layer, Shape
from evalsvc.spec.search import Search

VECTOR_WIDTH = 16
"""The most float32 numbers that a CPU takes in one instruction."""


def write_muzero(weights: MuZeroWeights, gamma: float | None) -> Builder:
    graph = MuZeroWriter(weights).main()
    graph.attach(DYNAMICS_GRAPH, MuZeroWriter(weights).dynamics())
    graph.annotate("evalsvc.kind", "search")
    spec = weights.network
    state_search(graph, Search(rule=spec.search_rule, gamma=gamma, margin=spec.search_margin))
    return graph


def state_search(graph: Builder, search: Search) -> None:
    graph.annotate("evalsvc.search", search.model_dump_json())


class MuZeroWriter(LayerWriter):
    """Writes one graph."""

    def __init__(self, weights: MuZeroWeights) -> None:
        super().__init__(weights.arrays)
        self._spec = weights.network

    def main(self) -> Builder:
        graph, spec = self._graph, self._spec
        x = graph.input("observation", spec.observation.dtype, spec.observation.shape)
        x = graph.reshape(scale_input(graph, x, spec.observation), *spec.input_shape)
        shared = self._latent(self._through("representation", x))
        add_policy(graph, self._through("policy", shared), spec.actions)
        graph.output("value", self._in_reward_units(self._expectation("value", shared)), (1,))
        return graph

    def dynamics(self) -> Builder:
        graph, spec = self._graph, self._spec
        latent = graph.input("previous_latent", "float32", spec.latent_shape)
        if sides := spec.latent_shape[1:]:
            shares = np.arange(spec.actions) / spec.actions
            codes = np.multiply.outer(shares, np.ones((1, *sides)))
        else:
            codes = np.eye(spec.actions)
        action = graph.op("Gather", graph.constant(codes), graph.input("action", "int64", ()))
        unscaled = self._through("dynamics", graph.op("Concat", latent, action, axis=1))
        shared = self._latent(unscaled)
        policy = graph.op("Softmax", self._through("policy", shared), axis=-1)
        graph.output("policy", policy, (spec.actions,))
        # Decoded together, since a search pays for each node at each simulation.
        means = self._expectation("reward", unscaled), self._expectation("value", shared)
        both = self._in_reward_units(graph.op("Concat", *means, axis=1))
        for column, name in enumerate(("reward", "value")):
            graph.output(name, graph.op("Gather", both, graph.integers(column), axis=1), (1,))
        return graph

    def _latent(self, unscaled: str) -> str:
        """Outputs the scaled state, and gives what the policy and the value read."""
        graph, op, shape = self._graph, self._graph.op, self._spec.latent_shape
        axes, smallest = graph.integers(*((2, 3) if shape[1:] else (1,))), SMALLEST_RANGE
        raised = op("Sub", unscaled, op("ReduceMin", unscaled, axes))
        span, least = op("ReduceMax", raised, axes), graph.constant(smallest)
        latent = op(
            "Div", raised, op("Where", op("Less", span, least), op("Add", span, least), span)
        )
        graph.output("latent", latent, shape)
        return self._through("prediction", "latent")

    def _expectation(self, part: str, x: str) -> str:
        graph, [atoms] = self._graph, self._spec.shapes(part)[-1]
        masses = graph.op("Softmax", self._through(part, x), axis=-1)
        return graph.op("MatMul", masses, graph.constant(np.arange(atoms)[:, None] - atoms // 2))

    def _in_reward_units(self, rescaled: str) -> str:
        graph, scale = self._graph, self._spec.reward_scale
        learned = unrescaled(graph, rescaled, RESCALING_EPS)
        return learned if scale == 1 else graph.op("Mul", learned, graph.constant(scale))

    def _through(self, part: str, x: str) -> str:
        graph, earlier = self._graph, x
        for prefix, layer, shape in self._spec.layers(part):
            flat = x if layer.kernel or len(shape) == 1 else graph.op("Flatten", x)
            y = self._normalised(prefix, layer, self._mapped(prefix, layer, flat))
            y = self._pooled(layer, y)
            y = self._activated(prefix, layer, graph.op("Add", y, earlier) if layer.residual else y)
            earlier, x = x, graph.op("Identity", self._averaged(layer, y, shape), name=prefix)
        return x

    def _activated(self, prefix: str, layer: Layer, y: str) -> str:
        """Elu itself, in place of five nodes, where a batch leaves it no odd entries to round."""
        if layer.activation == "elu" and layer.units % VECTOR_WIDTH == 0:
            return self._graph.op("Elu", y)
        return super()._activated(prefix, layer, y)

    def _averaged(self, layer: MuZeroLayer, y: str, input_shape: Shape) -> str:
        graph = self._graph
        if layer.average is None:
            return y
        if layer.average == "half":
            window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
            return graph.op("AveragePool", y, count_include_pad=1, **window)  # type: ignore[arg-type]
        rows, columns = map(_window_means, layer.output_shape(input_shape)[1:], layer.average)
        narrowed = graph.op("MatMul", y, graph.constant(columns.T))
        return graph.op("MatMul", graph.constant(rows), narrowed)


def _window_means(side: int, pooled: int) -> np.ndarray:
    """An adaptive average pool along one axis, as a matrix [pooled, side]."""
    windows = np.zeros((pooled, side))
    for index, row in enumerate(windows):
        row[index * side // pooled : math.ceil((index + 1) * side / pooled)] = 1
    return np.asarray(windows / windows.sum(axis=1, keepdims=True))
