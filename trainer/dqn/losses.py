"""Targets and losses, as pure functions of tensors. Losses are [B], so that replay can weight them.

`discount` is gamma**n, or 0 after a true terminal. A truncated episode keeps its discount.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def of_action(outputs: Tensor, action: Tensor) -> Tensor:
    """[B, N] from outputs [B, A, N] and int64 action [B]."""
    index = action[:, None, None].expand(-1, 1, outputs.shape[2])
    return outputs.gather(1, index).squeeze(1)


def only_allowed(q: Tensor, mask: Tensor | None) -> Tensor:
    """q [B, A], with -inf where the mask [B, A] forbids the action."""
    return q if mask is None else q.masked_fill(~mask, -torch.inf)


def of_best_action(outputs: Tensor, chooser_q: Tensor) -> Tensor:
    """The target net's outputs [B, A, N] for the action that `chooser_q` [B, A] likes best.

    DQN lets the target net choose, and Double DQN the online net.
    """
    return of_action(outputs, chooser_q.argmax(dim=1))


def bellman_returns(reward: Tensor, discount: Tensor, next_returns: Tensor) -> Tensor:
    """[B, N] from reward and discount [B], and next_returns [B or 1, N]."""
    if reward.ndim != 1 or reward.shape != discount.shape or next_returns.ndim != 2:
        raise ValueError("reward and discount must be [B], and next_returns [B, N]")
    return torch.addcmul(reward[:, None], discount[:, None], next_returns)


def td_loss(q: Tensor, target: Tensor, *, huber: bool) -> Tensor:
    """Half the squared error of q [B] against target [B]; with `huber`, linear beyond 1."""
    if q.shape != target.shape:  # [B, 1] would broadcast
        raise ValueError(f"q is {list(q.shape)} but its target is {list(target.shape)}")
    return F.huber_loss(q, target, reduction="none", delta=1.0 if huber else 1e30)


def project(returns: Tensor, masses: Tensor, support: Tensor) -> Tensor:
    """Masses [B, M] at returns [B, M], shared between the nearest atoms of an even support [N]."""
    last = len(support) - 1
    place = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    return (spread_densely if masses.is_cuda else spread_sparsely)(place, masses, last + 1)


def spread_sparsely(place: Tensor, masses: Tensor, atoms: int) -> Tensor:
    below = place.long().clamp(0, atoms - 2)
    upper_share = masses * (place - below)
    spread = masses.new_zeros(len(masses), atoms).scatter_add_(1, below, masses - upper_share)
    return spread.scatter_add_(1, below + 1, upper_share)


def spread_densely(place: Tensor, masses: Tensor, atoms: int) -> Tensor:
    """The same sum in a fixed order, which CUDA's scatter does not keep."""
    distance = (place[:, :, None] - torch.arange(atoms, device=place.device)).abs()
    return ((1 - distance).clamp_min(0) * masses[:, :, None]).sum(dim=1)


def categorical_loss(logits: Tensor, target_masses: Tensor) -> Tensor:
    """Cross-entropy of logits [B, N] against masses [B, N]."""
    return -(target_masses * logits.log_softmax(dim=1)).sum(dim=1)


def quantile_loss(quantiles: Tensor, taus: Tensor, targets: Tensor, kappa: float) -> Tensor:
    """The quantile Huber loss: summed over quantiles [B, N], averaged over targets [B, M].

    `taus` is [B or 1, N]. A kappa of 0 gives the plain pinball loss.
    """
    pairs = (*quantiles.shape, targets.shape[1])
    ours, theirs = quantiles[:, :, None].expand(pairs), targets[:, None, :].expand(pairs)
    weight = ((ours.detach() - theirs).sign_().clamp_min_(0) - taus[:, :, None]).abs_()
    distance = F.smooth_l1_loss(ours, theirs, reduction="none", beta=kappa)
    return (weight * distance).sum(dim=(1, 2)) / targets.shape[1]
