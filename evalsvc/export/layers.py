"""Writes the parts of one described layer as ONNX nodes."""

from evalsvc.export.builder import Builder
from evalsvc.spec.network import Layer
from evalsvc.spec.signature import Arrays

PLAIN_ACTIVATIONS = {
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
    "gelu": "Gelu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
}
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


class LayerWriter:
    """`prefix` names a layer's arrays."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._graph = arrays, Builder()

    def _mapped(self, prefix: str, layer: Layer, x: str) -> str:
        graph, own = self._graph, self._own(prefix, "weight", "bias")
        if layer.kernel:
            return graph.op("Conv", x, *own, strides=[layer.stride] * 2, pads=[layer.padding] * 4)
        return graph.op("Gemm", x, *own, transB=1)

    def _pooled(self, layer: Layer, y: str) -> str:
        if layer.pool is None:
            return y
        size, stride, pads = ([number] * 2 for number in layer.pool)
        return self._graph.op("MaxPool", y, kernel_shape=size, strides=stride, pads=pads * 2)

    def _normalised(self, prefix: str, layer: Layer, y: str) -> str:
        if layer.norm is None:
            return y
        affine = self._own(prefix, "norm.weight", "norm.bias")
        if layer.norm == "layer":
            return self._graph.op("LayerNormalization", y, *affine, axis=1)
        if layer.norm == "channel":
            op = self._graph.op
            y = op("LayerNormalization", op("Transpose", y, perm=(0, 2, 3, 1)), *affine, axis=3)
            return op("Transpose", y, perm=(0, 3, 1, 2))
        running = self._own(prefix, "norm.running_mean", "norm.running_var")
        return self._graph.op("BatchNormalization", y, *affine, *running)

    def _activated(self, prefix: str, layer: Layer, y: str) -> str:
        graph, activation = self._graph, layer.activation
        if activation == "prelu":
            slope = self._arrays[f"{prefix}.slope"]
            return graph.op(
                "PRelu", y, graph.constant(slope[:, None, None] if layer.kernel else slope)
            )
        if activation == "none":
            return y
        if activation == "silu":
            return graph.op("Mul", y, graph.op("Sigmoid", y))
        if activation in PLAIN_ACTIVATIONS:
            return graph.op(PLAIN_ACTIVATIONS[activation], y)
        # The Elu and Selu operators round the last few entries of a batch differently.
        positive = graph.op("Relu", y)
        below = graph.op("Sub", graph.op("Exp", graph.op("Sub", y, positive)), graph.constant(1))
        if activation == "elu":
            return graph.op("Add", positive, below)
        below = graph.op("Mul", below, graph.constant(SELU_ALPHA))
        return graph.op("Mul", graph.op("Add", positive, below), graph.constant(SELU_SCALE))

    def _own(self, prefix: str, *names: str) -> list[str]:
        keys = [f"{prefix}.{name}" for name in names]
        return [self._graph.constant(self._arrays[key], name=key) for key in keys]
