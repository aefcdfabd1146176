"""Adam without `torch.optim`'s classes, which import the compiler: that takes seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


class FusedAdam(nn.Module):
    """Its buffers are its state. It leaves alone a weight that has no gradient."""

    def __init__(self, weights: Iterable[Tensor], epsilon: float, decay: float = 0.0) -> None:
        super().__init__()
        self._epsilon, self._decay = epsilon, decay
        self._states = [
            (weight, torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(()))
            for weight in weights
        ]
        for index, (_, *state) in enumerate(self._states):
            for name, tensor in zip(("mean", "variance", "updates"), state, strict=True):
                self.register_buffer(f"{name}{index}", tensor)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """It uses the gradients up."""
        if not (moving := [state for state in self._states if state[0].grad is not None]):
            return
        weights, means, variances, updates = map(list, zip(*moving, strict=True))
        adam(
            weights,
            [weight.grad for weight in weights],
            means,
            variances,
            [],
            updates,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._decay,
            decoupled_weight_decay=True,
            eps=self._epsilon,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None
