"""One described layer as a torch module."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.spec.network import Activation, Layer, Shape

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
INITIAL_SIGMA = 0.5

Factors = tuple[Tensor, Tensor]
"""A noisy layer's input and output factors: [B, inputs] and [B, units], or one shared row."""


class Block(nn.Module):
    """Linear map, norm, activation; initialised as torch's own layers are."""

    def __init__(self, layer: Layer, input_shape: Shape) -> None:
        super().__init__()
        self.layer = layer
        inputs = (input_shape[0], *layer.kernel) if layer.kernel else (math.prod(input_shape),)
        bound = 1 / math.sqrt(math.prod(inputs))
        self.weight = nn.Parameter(torch.empty(layer.units, *inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(layer.units).uniform_(-bound, bound))
        if layer.noisy:
            self.weight_sigma = nn.Parameter(torch.full_like(self.weight, INITIAL_SIGMA * bound))
            self.bias_sigma = nn.Parameter(torch.full_like(self.bias, INITIAL_SIGMA * bound))
        self.norm: nn.Module | None = None
        if layer.norm == "batch":
            self.norm = (nn.BatchNorm2d if layer.kernel else nn.BatchNorm1d)(layer.units)
        elif layer.norm == "layer":
            self.norm = nn.LayerNorm(list(layer.output_shape(input_shape)))

    def forward(self, x: Tensor, factors: Factors | None = None) -> Tensor:
        if self.layer.kernel:
            y = F.conv2d(x, self.weight, self.bias, self.layer.stride, self.layer.padding)
        else:
            x = x.flatten(1)
            y = F.linear(x, self.weight, self.bias)
            if factors is not None:
                y = y + factors[1] * F.linear(x * factors[0], self.weight_sigma, self.bias_sigma)
        if self.norm is not None:
            y = self.norm(y)
        return ACTIVATIONS[self.layer.activation](y)
