"""A QNetwork laid out for training: all its weights in one vector, and optionally in bf16."""

import math
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.cuda import upload
from torch import Tensor, nn

from evalsvc.networks.layers import Block
from evalsvc.networks.q_network import QNetwork, scale_observations
from evalsvc.spec.network import Network, Observation


def named_views(flat: Tensor, spec: Network) -> dict[str, Tensor]:
    """Each weight's place in one vector. Convolutions are channels-last."""
    shapes = spec.weight_shapes()
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes.values()])
    return {
        name: piece.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        if len(shape) == 4
        else piece.view(shape)
        for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def initial_weights(spec: Network, seed: int) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        state = QNetwork(spec).state_dict()
    flat = torch.empty(spec.parameters)
    for name, view in named_views(flat, spec).items():
        view.copy_(state[name])
    return flat


class FlatNetwork:
    """Computes with `weights`, an fp32 vector. Call `refresh` after changing it.

    In bf16 the output layers stay in fp32: bf16 resolves a Q of 4 to 0.03, which is as large as
    the differences between actions.
    """

    def __init__(self, spec: Network, weights: Tensor, dtype: torch.dtype) -> None:
        self.spec, self.weights, self._dtype = spec, weights, dtype
        self._device, self._noise_size = weights.device, spec.noise_size
        scaled = Observation(shape=spec.observation.network_shape, dtype="float32")
        with torch.random.fork_rng(devices=[]):
            self.module = QNetwork(spec.model_copy(update={"observation": scaled}))
        self.levels = self.module.levels.to(self._device)
        self.module.levels = self.levels.to(dtype)  # QNetwork casts its input to this type
        self._rounded = weights.to(dtype)  # in fp32, the same tensor
        outputs = (
            f"q_stream.{len(spec.q_stream) - 1}",
            f"value_stream.{len(spec.value_stream) - 1}",
        )
        exact, rounded = named_views(weights, spec), named_views(self._rounded, spec)
        self.parameters: dict[str, nn.Parameter] = {}
        for name in exact:
            owner, _, attribute = name.rpartition(".")
            self.parameters[name] = nn.Parameter((exact if owner in outputs else rounded)[name])
            setattr(self.module.get_submodule(owner), attribute, self.parameters[name])
        if dtype != torch.float32:
            for module in self.module.modules():
                if isinstance(module, Block | nn.Linear):
                    module.register_forward_pre_hook(_cast_inputs)

    def copy(self) -> "FlatNetwork":
        return FlatNetwork(self.spec, self.weights.clone(), self._dtype)

    def load(self, weights: Tensor) -> None:
        self.weights.copy_(weights)
        self.refresh()

    def refresh(self) -> None:
        if self._rounded is not self.weights:
            self._rounded.copy_(self.weights)

    def inputs(self, observations: Tensor) -> Tensor:
        """Observations as the game gives them, ready for `outputs`."""
        spec = self.spec.observation
        observations = observations.to(self._device, non_blocking=True)
        if observations.ndim == 4 and not spec.channels_last:
            observations = observations.contiguous(memory_format=torch.channels_last)
        return scale_observations(observations, spec, self._dtype)

    def outputs(self, inputs: Tensor, noise: Tensor | None, taus: Tensor | None) -> Tensor:
        """[B, A, N] in fp32."""
        return self.module.outputs(inputs, noise, taus)

    def expectation(self, outputs: Tensor) -> Tensor:
        """Q [B, A]."""
        if self.spec.head.kind == "categorical":  # on the support before it was rounded
            return (outputs.softmax(dim=2) * self.levels).sum(dim=2)
        return self.module.expectation(outputs)

    def draw_noise(self, rng: np.random.Generator, rows: int) -> Tensor | None:
        """Factorised noise [rows, noise_size], if there are noisy layers."""
        if not self._noise_size:
            return None
        normal = torch.from_numpy(rng.standard_normal((rows, self._noise_size), np.float32))
        return normal.abs().sqrt_().copysign_(normal).to(self._device, non_blocking=True)

    def draw_taus(self, rng: np.random.Generator, rows: int, count: int) -> Tensor | None:
        """Levels [rows, count], if the head is implicit."""
        if self.spec.head.kind != "implicit":
            return None
        return upload(rng.random((rows, count), np.float32), self._device)


def _cast_inputs(module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    dtype = module.weight.dtype
    x, *factors = arguments
    return (x.to(dtype), *(tuple(side.to(dtype) for side in pair) for pair in factors))
