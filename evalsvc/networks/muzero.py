"""A described MuZero network as a torch module: what the trainer trains and parity trusts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evalsvc.networks.layers import Block, DescribedModule
from evalsvc.networks.q_network import scale_observations, unrescaled
from evalsvc.spec.muzero import PARTS, RESCALING_EPS, SMALLEST_RANGE, MuZeroNetwork, MuZeroWeights


class MuZeroModule(DescribedModule):
    """Rewards and values come as logits over their support; `decoded` makes numbers of them."""

    spec: MuZeroNetwork

    def __init__(self, spec: MuZeroNetwork) -> None:
        super().__init__()
        self.spec = spec
        for part in PARTS:
            blocks = (Block(layer, shape) for _, layer, shape in spec.layers(part))
            self.add_module(part, nn.ModuleList(blocks))

    def to_weights(self) -> MuZeroWeights:
        return MuZeroWeights(self.spec, self._arrays())

    def represent(self, observation: Tensor) -> Tensor:
        """The latent states."""
        x = scale_observations(observation, self.spec.observation, next(self.parameters()).dtype)
        return _scaled(self._through("representation", x.reshape(-1, *self.spec.input_shape)))

    def advance(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next latent states, and the rewards' logits."""
        following, unscaled = self.transition(latent, action)
        return following, self.reward_logits(unscaled)

    def transition(self, latent: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The next latent states, after their scaling and before it."""
        if latent.ndim == 2:
            encoded = F.one_hot(action, self.spec.actions).to(latent.dtype)
        else:
            share = action.to(latent.dtype) / self.spec.actions
            encoded = share[:, None, None, None].expand(-1, 1, *latent.shape[2:])
        unscaled = self._through("dynamics", torch.cat([latent, encoded], dim=1))
        return _scaled(unscaled), unscaled

    def reward_logits(self, unscaled: Tensor) -> Tensor:
        return self._through("reward", unscaled)

    def heads(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's logits and the value's."""
        shared = self._through("prediction", latent)
        return self._through("policy", shared), self._through("value", shared)

    def decoded(self, logits: Tensor) -> Tensor:
        """[B, 1], in reward units."""
        support = torch.arange(logits.shape[1], device=logits.device) - logits.shape[1] // 2
        mean = (logits.softmax(dim=1) * support).sum(dim=1, keepdim=True)
        return unrescaled(mean, RESCALING_EPS) * self.spec.reward_scale

    def predict(self, observation: Tensor) -> dict[str, Tensor]:
        """`logits` and `value`, and one step ahead: as `SearchPolicy.outputs` names them."""
        latent = self.represent(observation)
        logits, value = self.heads(latent)
        actions = torch.arange(self.spec.actions).expand(len(latent), -1)
        steps = [self.advance(latent, action) for action in actions.T]
        ahead = [self.heads(following) for following, _ in steps]
        return {
            "logits": logits,
            "value": self.decoded(value),
            "reward": torch.hstack([self.decoded(reward) for _, reward in steps]),
            "next_value": torch.hstack([self.decoded(later) for _, later in ahead]),
            "next_policy": ahead[0][0].softmax(dim=1),
        }

    def _through(self, part: str, x: Tensor) -> Tensor:
        earlier = x
        for block in getattr(self, part):
            layer, y = block.layer, block(x)
            earlier, x = x, block.activated(y + earlier if layer.residual else y)
            if layer.average == "half":
                x = F.avg_pool2d(x, 3, stride=2, padding=1)
            elif layer.average:
                x = F.adaptive_avg_pool2d(x, layer.average)
        return x


def _scaled(latent: Tensor) -> Tensor:
    axes = (1,) if latent.ndim == 2 else (2, 3)
    lowest = latent.amin(axes, keepdim=True)
    span = latent.amax(axes, keepdim=True) - lowest
    return (latent - lowest) / torch.where(span < SMALLEST_RANGE, span + SMALLEST_RANGE, span)
