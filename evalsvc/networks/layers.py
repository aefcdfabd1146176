"""A described layer as a torch module, and what every described network shares."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.spec.agent import Described
from evalsvc.spec.network import Activation, Layer, RewardInput, Shape
from evalsvc.spec.signature import Arrays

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
SQUASHES: dict[RewardInput, Callable[[Tensor], Tensor]] = {
    "raw": lambda reward: reward,
    "clip": lambda reward: reward.clamp(-1, 1),
    "sign": torch.sign,
    "tanh": torch.tanh,
}
INITIAL_SIGMA, INITIAL_SLOPE = 0.5, 0.25

Factors = tuple[Tensor, Tensor]
"""A noisy layer's input and output factors: [B, inputs] and [B, units], or one shared row."""


class DescribedModule(nn.Module):
    """Built from `spec` alone, which also names its arrays."""

    spec: Any

    @classmethod
    def from_weights(cls, weights: Described) -> Self:
        with torch.random.fork_rng(devices=[]):  # the caller may be a seeded training loop
            module = cls(weights.network)
        arrays = {name: torch.tensor(array) for name, array in weights.arrays.items()}
        module.load_state_dict(module.state_dict() | arrays)
        return module.eval()

    def _arrays(self) -> Arrays:
        state, names = self.state_dict(), self.spec.weight_shapes()
        return {name: state[name].float().cpu().contiguous().numpy().copy() for name in names}


class Block(nn.Module):
    """Linear map, norm, activation; initialised as torch's own layers are."""

    weight: nn.Parameter
    bias: nn.Parameter
    weight_sigma: nn.Parameter
    bias_sigma: nn.Parameter
    weight_hh: nn.Parameter
    bias_hh: nn.Parameter
    slope: nn.Parameter

    def __init__(self, layer: Layer, input_shape: Shape, actions: int = 0) -> None:
        super().__init__()
        self.layer, shapes = layer, layer.weight_shapes(input_shape, actions)
        bound = 1 / math.sqrt(layer.units if layer.cell else math.prod(shapes["weight"][1:]))
        for name, shape in shapes.items():
            if name.endswith("sigma"):
                initial = torch.full(shape, INITIAL_SIGMA * bound)
            elif name == "slope":
                initial = torch.full(shape, INITIAL_SLOPE)
            else:
                initial = torch.empty(shape).uniform_(-bound, bound)
            self.register_parameter(name, nn.Parameter(initial))
        self.norm: nn.Module | None = None
        if layer.norm == "batch":
            self.norm = (nn.BatchNorm2d if layer.kernel else nn.BatchNorm1d)(layer.units)
        elif layer.norm == "layer":
            self.norm = nn.LayerNorm(list(layer.output_shape(input_shape, pooled=False)))
        elif layer.norm == "channel":
            self.norm = nn.LayerNorm(layer.units)

    def forward(self, x: Tensor, factors: Factors | None = None) -> Tensor:
        """All that comes before the skip and the activation."""
        if self.layer.kernel:
            y = F.conv2d(x, self.weight, self.bias, self.layer.stride, self.layer.padding)
        else:
            x = x.flatten(1)
            y = F.linear(x, self.weight, self.bias)
            if factors is not None:
                y = y + factors[1] * F.linear(x * factors[0], self.weight_sigma, self.bias_sigma)
        y = self._normalised(y)
        return F.max_pool2d(y, *self.layer.pool) if self.layer.pool else y

    def recur(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """A cell's output, before the activation, and its next memory."""
        weights = self.weight, self.weight_hh, self.bias, self.bias_hh
        if self.layer.cell == "gru":
            y = memory = torch.gru_cell(x, memory, *weights)
        else:
            y, cell_state = torch.lstm_cell(x, memory.chunk(2, dim=1), *weights)
            memory = torch.cat([y, cell_state], dim=1)
        return self._normalised(y), memory

    def activated(self, y: Tensor) -> Tensor:
        if self.layer.activation == "prelu":
            return F.prelu(y, self.slope)
        return ACTIVATIONS[self.layer.activation](y)

    def _normalised(self, y: Tensor) -> Tensor:
        if self.norm is None:
            return y
        across = self.layer.norm == "channel"
        normalised: Tensor = self.norm(y.movedim(1, 3)).movedim(3, 1) if across else self.norm(y)
        return normalised
