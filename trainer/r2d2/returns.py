"""Targets and priorities, as pure functions. Time is the first axis.

A sequence has T steps and T + 1 states. `valid` [T, ...] is false after its last real step, and
`discount` [T, ...] is gamma, or 0 where the step led to a terminal state.
"""

import torch
from torch import Tensor

RESCALING_EPS = 0.001


def rescaled(x: Tensor) -> Tensor:
    """h, of Pohlen et al. (2018). `networks.q_network.unrescaled` undoes it."""
    return x / ((x.abs() + 1).sqrt() + 1) + RESCALING_EPS * x


def n_step_returns(
    reward: Tensor, discount: Tensor, value: Tensor, valid: Tensor, n: int
) -> Tensor:
    """[T, ...], from `value` [T + 1, ...]. Near the end, a return has fewer than `n` steps."""
    returns = value.clone()
    for _ in range(n):
        returns[:-1] = torch.where(valid, reward + discount * returns[1:], value[:-1])
    return returns[:-1]


def retrace_returns(
    reward: Tensor, discount: Tensor, value: Tensor, taken: Tensor, trace: Tensor, valid: Tensor
) -> Tensor:
    """[T, ...], by Munos et al. (2016).

    `value` [T + 1, ...] is the target policy's mean Q. `taken` [T, ...] is the played action's Q,
    and `trace` [T, ...] is its lambda * min(1, pi / mu).
    """
    carry = (discount[:-1] * (trace * valid)[1:]).expand_as(taken[1:])
    returns = reward + discount * value[1:]
    returns[:-1] -= carry * taken[1:]
    rows = returns.unbind()
    for step, share in reversed(list(enumerate(carry.unbind()))):
        rows[step].addcmul_(share, rows[step + 1])
    return returns


def sequence_priority(error: Tensor, valid: Tensor, mix: float) -> Tensor:
    """[B], from `error` [T, B]: a mix of the largest and the mean."""
    size = error.abs() * valid
    return mix * size.amax(dim=0) + (1 - mix) * size.sum(dim=0) / valid.sum(dim=0)
