"""A MuZero network's structure, from which both its torch module and its ONNX graphs are built.

Weights are named `{part}.{index}.{name}`, with the names that `spec.network` gives a layer's.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt, model_validator

from evalsvc.spec.base import Frozen, Probability
from evalsvc.spec.network import Layer, Observation, Shape
from evalsvc.spec.search import SearchRule

DYNAMICS_GRAPH = "dynamics"
PARTS = ("representation", "dynamics", "reward", "prediction", "policy", "value")
RESCALING_EPS = 0.001
SMALLEST_RANGE = 1e-5
"""Added to a latent state's range where that is smaller still."""


class MuZeroLayer(Layer):
    residual: bool = False
    """Before its activation, it adds the input of the layer before it."""
    average: Literal["half"] | tuple[PositiveInt, PositiveInt] | None = None
    """A last average pool: 3 x 3 with stride 2 and padding 1, or an adaptive one to this size."""

    def final_shape(self, shape: Shape) -> Shape:
        units, *sides = self.output_shape(shape)
        if self.average == "half":
            return (units, *((side + 1) // 2 for side in sides))
        return (units, *(self.average or sides))


class MuZeroNetwork(Frozen):
    """A latent state is a vector or [C, H, W]. It, or each channel, is scaled to [0, 1].

    Rewards and values are logits over the integers from -S to S, under value rescaling.
    """

    observation: Observation
    actions: PositiveInt
    representation: tuple[MuZeroLayer, ...]
    """From the observation to a latent state."""
    dynamics: tuple[MuZeroLayer, ...]
    """From a latent state and an action to the next latent state. The action joins a vector
    one-hot, and [C, H, W] as one more channel that holds action / actions."""
    reward: tuple[MuZeroLayer, ...]
    """Reads the next latent state before its scaling."""
    prediction: tuple[MuZeroLayer, ...] = ()
    """What the policy and the value share."""
    policy: tuple[MuZeroLayer, ...]
    value: tuple[MuZeroLayer, ...]
    search_rule: SearchRule
    search_margin: Probability = 0.0
    reward_scale: PositiveFloat = 1.0
    """It learned from rewards that were divided by this."""

    @property
    def input_shape(self) -> Shape:
        """Convolutions take a vector as one row, and a matrix as one channel."""
        shape = self.observation.network_shape
        return (1, 1, *shape)[-3:] if self.representation[0].kernel else shape

    @property
    def latent_shape(self) -> Shape:
        return self.shapes("representation")[-1]

    def shapes(self, part: str) -> list[Shape]:
        """Of the part's input, and then of each layer's output."""
        if part == "representation":
            shapes = [self.input_shape]
        elif part == "dynamics":
            width, *sides = self.latent_shape
            shapes = [(width + (1 if sides else self.actions), *sides)]
        elif part in ("reward", "prediction"):
            shapes = [self.latent_shape]
        else:
            shapes = self.shapes("prediction")[-1:]
        for layer in getattr(self, part):
            shapes.append(layer.final_shape(shapes[-1]))
        return shapes

    def layers(self, *parts: str) -> Iterator[tuple[str, MuZeroLayer, Shape]]:
        """Each layer of `parts`, or of all, with its weights' prefix and its input's shape."""
        for part in parts or PARTS:
            shapes = self.shapes(part)
            for index, layer in enumerate(getattr(self, part)):
                yield f"{part}.{index}", layer, shapes[index]

    def weight_shapes(self) -> dict[str, Shape]:
        return {
            f"{prefix}.{name}": size
            for prefix, layer, shape in self.layers()
            for name, size in (
                layer.weight_shapes(shape, self.actions) | layer.norm_shapes(shape)
            ).items()
        }

    @property
    def parameters(self) -> int:
        shapes = self.weight_shapes().items()
        return sum(math.prod(shape) for name, shape in shapes if "running_" not in name)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not all(getattr(self, part) for part in PARTS if part != "prediction"):
            raise ValueError("only the prediction part may be empty")
        ends = {part: self.shapes(part)[-1] for part in PARTS}
        if ends["dynamics"] != self.latent_shape:
            raise ValueError("the dynamics must end in a latent state")
        if ends["policy"] != (self.actions,):
            raise ValueError(f"the policy must end in {self.actions} outputs")
        if any(len(ends[part]) > 1 or ends[part][0] % 2 == 0 for part in ("reward", "value")):
            raise ValueError("the reward and the value must end in an odd number of outputs")
        for part in PARTS:
            shapes = self.shapes(part)
            for index, layer in enumerate(getattr(self, part)):
                if layer.cell or layer.noisy or layer.skip:
                    raise ValueError("no layer here can be a cell, be noisy or have a skip")
                if (layer.pool or layer.average) and not layer.kernel:
                    raise ValueError("a pool follows a convolution")
                output = layer.output_shape(shapes[index])
                if layer.residual and not (index and shapes[index - 1] == output):
                    raise ValueError("a residual block must keep its input's shape")
        return self


@dataclass(frozen=True, slots=True)
class MuZeroWeights:
    network: MuZeroNetwork
    arrays: dict[str, NDArray[np.float32]]

    @property
    def observation(self) -> Observation:
        return self.network.observation

    @property
    def actions(self) -> int:
        return self.network.actions
