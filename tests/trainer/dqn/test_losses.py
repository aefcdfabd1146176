import math

import numpy as np
import pytest
import torch
from evalsvc_trainer.dqn import losses
from hypothesis import given
from hypothesis import strategies as st

from evalsvc.networks.q_network import combine_dueling

t = torch.tensor
seeds = st.integers(0, 2**32)


@pytest.mark.parametrize(("chooser", "expected"), [([4, 4, 5], 5.5), ([3, 5, 4], 4.6)])
def test_dqn_and_double_dqn_targets_of_the_worked_example(chooser, expected):
    best = losses.of_best_action(t([[[4.0], [4.0], [5.0]]]), t([chooser]))
    assert losses.bellman_returns(t([1.0]), t([0.9]), best).item() == pytest.approx(expected)


def dueling_q(value, advantage, centring):
    q = combine_dueling(t([[[value]]]), t(advantage)[None, :, None], centring)
    return q.flatten().tolist()


def test_dueling_worked_examples():
    assert dueling_q(5.0, [1.0, 3.0, 2.0], "mean") == [4, 6, 5]
    assert dueling_q(5.0, [1.0, 3.0, 2.0], "max") == [3, 5, 4]
    small, large = (10.0, [0.0, 1, -1, 0]), (100.0, [-90.0, -89, -91, -90])
    assert dueling_q(*small, "none") == dueling_q(*large, "none") == [10, 11, 9, 10]
    assert dueling_q(*small, "mean") != dueling_q(*large, "mean")


def test_td_loss_is_linear_beyond_one_only_with_huber():
    q, target = t([1.5, 5.0]), t([2.0, 2.0])
    assert losses.td_loss(q, target, huber=True).tolist() == [0.125, 2.5]
    assert losses.td_loss(q, target, huber=False).tolist() == [0.125, 4.5]


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="target"):
        losses.td_loss(torch.zeros(2), torch.zeros(2, 1), huber=True)
    with pytest.raises(ValueError, match="discount"):
        losses.bellman_returns(torch.zeros(2), torch.zeros(2, 1), torch.zeros(2, 1))


def slow_projection(returns, masses, support):
    projected = [0.0] * len(support)
    for value, mass in zip(returns, masses, strict=True):
        value = min(max(value, support[0]), support[-1])
        place = (value - support[0]) / (support[1] - support[0])
        below, above = math.floor(place), min(math.ceil(place), len(support) - 1)
        if below == above:
            projected[below] += mass
        else:
            projected[below] += mass * (above - place)
            projected[above] += mass * (place - below)
    return projected


@given(
    seed=seeds,
    atoms=st.integers(2, 21),
    reward=st.floats(-30, 30) | st.integers(-12, 12),  # whole rewards land exactly on atoms
    discount=st.sampled_from([0, 0.5, 0.99, 1]),
)
def test_projection_matches_a_loop(seed, atoms, reward, discount):
    support = np.linspace(-10, 10, atoms)
    masses = np.random.default_rng(seed).dirichlet(np.ones(atoms), size=2)
    returns = np.array([[reward], [-reward]]) + discount * support
    expected = [slow_projection(*row, support) for row in zip(returns, masses, strict=True)]
    np.testing.assert_allclose(
        losses.project(t(returns), t(masses), t(support)), expected, atol=1e-9
    )


@given(seed=seeds, atoms=st.integers(2, 21))
def test_the_projection_that_cuda_uses_equals_the_other(seed, atoms):
    rng = np.random.default_rng(seed)
    place = t(rng.uniform(-2, atoms + 1, (3, 7)).clip(0, atoms - 1))
    masses = t(rng.random((3, 7)))
    torch.testing.assert_close(
        losses.spread_densely(place, masses, atoms), losses.spread_sparsely(place, masses, atoms)
    )


def slow_quantile_loss(quantiles, taus, targets, kappa):
    total = 0.0
    for quantile, tau in zip(quantiles, taus, strict=True):
        for target in targets:
            error = target - quantile
            huber = error**2 / (2 * kappa) if abs(error) < kappa else abs(error) - kappa / 2
            total += abs(tau - (error < 0)) * huber / len(targets)
    return total


@given(
    seed=seeds, ours=st.integers(1, 6), theirs=st.integers(1, 6), kappa=st.sampled_from([0, 1, 2.5])
)
def test_quantile_loss_matches_a_loop(seed, ours, theirs, kappa):
    rng = np.random.default_rng(seed)
    arrays = rng.normal(0, 2, (3, ours)), rng.random((3, ours)), rng.normal(0, 2, (3, theirs))
    expected = [slow_quantile_loss(*row, kappa) for row in zip(*arrays, strict=True)]
    np.testing.assert_allclose(losses.quantile_loss(*map(t, arrays), kappa), expected)


def test_categorical_loss_is_the_cross_entropy():
    loss = losses.categorical_loss(t([[0.25, 0.75]]).log() + 3, t([[0.5, 0.5]]))
    assert loss.item() == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 2)
