"""MuZero's loss over an unrolled stretch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from evalsvc.networks.muzero import MuZeroModule
from evalsvc.spec.muzero import RESCALING_EPS


@dataclass(frozen=True, slots=True, kw_only=True)
class Targets:
    """For B stretches of K actions. Each weight is 0 or 1."""

    rewards: Tensor  # [B, K]
    values: Tensor  # [B, K + 1]
    known: Tensor  # [B, K + 1], the weight of a state's value and of the reward before it
    policies: Tensor  # [B, K + 1, A], zeros where there is none
    latents: Tensor | None  # [B, K, L], of the real later states
    real: Tensor  # [B, K], their weights


def two_hot(numbers: Tensor, support: int) -> Tensor:
    """Each number, rescaled, split between the two nearest of the integers -support to support."""
    rescaled = numbers.sign() * ((numbers.abs() + 1).sqrt() - 1) + RESCALING_EPS * numbers
    atoms = torch.arange(-support, support + 1, device=numbers.device)
    return (1 - (rescaled.clamp(-support, support)[..., None] - atoms).abs()).clamp(min=0)


def unrolled_loss(
    module: MuZeroModule,
    observations: Tensor,
    actions: Tensor,
    targets: Targets,
    value_weight: float,
    consistency_weight: float,
) -> Tensor:
    """The mean over B first `observations`, each followed by its `actions` [B, K].

    The K later steps together weigh as much as the first.
    """
    latents, unscaled = [module.represent(observations)], []
    for action in actions.T:
        latent, before_scaling = module.transition(latents[-1], action)
        latents.append(latent.lerp(latent.detach(), 0.5))  # which halves its gradient
        unscaled.append(before_scaling)
    # Each head runs once, over all the steps.
    states, (batch, unroll) = torch.stack(latents, dim=1), actions.shape
    policy, value = (x.view(batch, unroll + 1, -1) for x in module.heads(states.flatten(0, 1)))
    reward = module.reward_logits(torch.stack(unscaled, dim=1).flatten(0, 1))
    support = value.shape[2] // 2
    of_states = _cross_entropy(policy, targets.policies)
    of_states += (
        value_weight * _cross_entropy(value, two_hot(targets.values, support)) * targets.known
    )
    of_steps = _cross_entropy(reward.view(batch, unroll, -1), two_hot(targets.rewards, support))
    of_steps = of_steps * targets.known[:, 1:]
    if targets.latents is not None:
        distances = F.mse_loss(states[:, 1:], targets.latents, reduction="none").mean(dim=2)
        of_steps = of_steps + consistency_weight * distances * targets.real
    return (of_states[:, 0] + (of_states[:, 1:] + of_steps).mean(dim=1)).mean()


def _cross_entropy(logits: Tensor, masses: Tensor) -> Tensor:
    return -(masses * logits.log_softmax(dim=-1)).sum(dim=-1)
