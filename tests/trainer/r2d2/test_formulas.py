"""Returns, rewards, arms and the bandit, against examples worked by hand and against rlax."""

import numpy as np
import pytest
import torch
from evalsvc_trainer.dqn.architecture import normalised
from evalsvc_trainer.plan import make_plan
from evalsvc_trainer.r2d2 import returns
from evalsvc_trainer.r2d2.arms import arm_scores, best_arm, choose_arm, describe_arms
from evalsvc_trainer.r2d2.novelty import Moments
from pytest import approx
from torch import tensor as t

from evalsvc.agents import ngu
from evalsvc.networks.q_network import unrescaled
from evalsvc.spec.network import Observation

NO_RLAX = "the oracle is not installed: pip install rlax"


def settings_of(algo, **changes):
    return make_plan({"env": "CartPole-v1", "algo": algo, "steps": 10, **changes}).settings


def test_rescaling_and_its_inverse():
    assert returns.rescaled(t([3.0, -8, 99])).tolist() == approx([1.003, -2.008, 9.099])
    assert unrescaled(t(2.0), returns.RESCALING_EPS).item() == approx(7.952349)


def test_a_rescaled_three_step_target():
    value = unrescaled(t([9.0, 9, 9, 2]), returns.RESCALING_EPS)
    found = returns.n_step_returns(t([1.0, 0, 2]), t([0.9] * 3), value, t([True] * 3), 3)[0]
    assert (found.item(), returns.rescaled(found).item()) == approx((8.417263, 2.077173))


@pytest.mark.parametrize(("last_discount", "expected"), [(0.5, [2.25, 2.5]), (0, [1.5, 1])])
def test_returns_stop_at_the_last_real_step_and_bootstrap_only_a_cap(last_discount, expected):
    reward, discount = t([1.0, 1, 70, 70]), t([0.5, last_discount, 0.5, 0.5])
    value, valid = t([50.0, 50, 3, 90, 90]), t([True, True, False, False])
    assert returns.n_step_returns(reward, discount, value, valid, 4)[:2].tolist() == expected
    traced = returns.retrace_returns(reward, discount, value, value[:-1], torch.ones(4), valid)
    assert traced[:2].tolist() == expected


def test_a_priority_mixes_the_largest_and_the_mean_error_of_real_steps():
    error, valid = t([[0.1], [-0.5], [2], [0.2], [50]]), torch.arange(5)[:, None] < 4
    assert returns.sequence_priority(error, valid, 0.9).item() == approx(1.87)


@pytest.mark.parametrize(("q", "pi", "expected"), [(1, 0.1, 2.1717), (2, 0.9, 3.1635)])
def test_retrace_cuts_the_trace_of_an_unlikely_action(q, pi, expected):
    found = returns.retrace_returns(
        reward=t([0, 3.7]),
        discount=t([0.9, 0]),
        value=t([0, 1.9, 0]),
        taken=t([0.0, q]),
        trace=t([0, 0.95 * min(1, pi / 0.5)]),
        valid=t([True, True]),
    )
    assert found[0].item() == approx(expected)


@pytest.mark.parametrize(
    ("distances", "expected"),
    [([0, 1, 2], 0.998926), ([1, 1, 1], 54.379354), ([0] * 10, 0.316128), ([], 0)],
)
def test_the_episodic_reward(distances, expected):
    assert ngu.episodic_reward(np.array(distances)) == approx(expected, abs=1e-6)


def test_the_episodic_memory_gives_the_nearest_and_drops_the_oldest(monkeypatch):
    monkeypatch.setattr(ngu, "CAPACITY", 12)
    memory = np.zeros((0, 1))
    for place in range(20):
        distances, memory = ngu.visit(memory, np.array([place]))
    assert distances.tolist() == [step**2 for step in range(1, 11)]
    assert memory.ravel().tolist() == [*range(8, 20)]


def test_running_moments_are_those_of_all_values():
    values, moments = np.random.default_rng(0).normal(1000, 2, 50).astype(np.float32), Moments()
    for part in np.split(values, [0, 1, 20]):
        moments.add(part, 50)
    assert (moments.mean, moments.std) == approx(
        (values.mean(dtype=float), values.std(dtype=float))
    )


def test_the_papers_families():
    arms = describe_arms(settings_of("ngu", arms=32, beta=0.3))
    assert [arms[i].beta for i in (0, 15, 16, 31)] == approx([0, 0.15, 0.198227, 0.3], abs=1e-6)
    papers = {"arms": 32, "gamma": 0.997, "gamma_end": 0.99}
    arms = describe_arms(settings_of("ngu", **papers))
    assert [arms[i].gamma for i in (0, 16, 31)] == approx([0.997, 0.994415, 0.99])
    arms = describe_arms(settings_of("agent57", **papers, gamma_start=0.9999))
    assert [arms[i].gamma for i in (0, 3, 7, 8, 31)] == approx(
        [0.9999, 0.99845, 0.997, 0.997, 0.99]
    )


def test_the_bandit_tries_each_arm_and_is_then_optimistic_but_evaluation_is_not():
    settings, rng = settings_of("agent57", arms=2, bandit_epsilon=0), np.random.default_rng(0)
    window = [(0, 1.0), (1, 1.8), (0, 3.0)]
    assert arm_scores(window, 2, optimistic=True).tolist() == approx([2.707107, 2.8])
    assert [choose_arm(window[:count], settings, rng) for count in (0, 1, 3)] == [0, 1, 1]
    assert (best_arm(window, 2), best_arm([(1, -5.0)], 2), best_arm([], 2)) == (0, 1, 0)


def test_each_game_has_its_own_epsilon():
    settings = settings_of("r2d2", games=8, epsilon_end=0.4**8)
    assert settings.epsilons_at(settings.warmup) == approx(0.4 ** np.arange(1, 9))
    assert settings.epsilons_at(0) == approx(np.ones(8))


def test_normalising_leaves_flags_and_constants_alone():
    seen = np.array([[10, 0, 7], [18, 1, 7]], np.float32)
    scaled = normalised(Observation(shape=(3,), dtype="float32"), seen, reach=2)
    assert (scaled.offset, scaled.divisor) == ((14, 0, 0), (2, 1, 1))


def test_rescaling_and_both_returns_equal_rlax():
    rlax = pytest.importorskip("rlax", reason=NO_RLAX)
    rng, steps = np.random.default_rng(0), 12
    x = rng.normal(0, 5, 40).astype(np.float32)
    assert returns.rescaled(t(x)).numpy() == approx(np.array(rlax.signed_hyperbolic(x)), abs=1e-5)
    theirs = np.array(rlax.signed_parabolic(x))
    assert unrescaled(t(x), 0.001).numpy() == approx(theirs, rel=1e-3, abs=1e-3)

    reward, taken, trace = rng.random((3, steps), np.float32)
    value = rng.random(steps + 1, np.float32)
    discount = rng.choice(np.float32([0, 0.9, 0.9, 0.9]), steps)
    given, valid = (t(reward), t(discount), t(value)), torch.ones(steps, dtype=torch.bool)
    theirs = rlax.n_step_bootstrapped_returns(reward, discount, value[1:], 5)
    assert returns.n_step_returns(*given, valid, 5).numpy() == approx(np.array(theirs), abs=1e-5)
    theirs = rlax.general_off_policy_returns_from_q_and_v(
        taken[1:], value[1:], reward, discount, trace[1:]
    )
    ours = returns.retrace_returns(*given, t(taken), t(trace), valid)
    assert ours.numpy() == approx(np.array(theirs), abs=1e-5)


def test_the_episodic_reward_equals_rlax():
    rlax = pytest.importorskip("rlax", reason=NO_RLAX)
    memory, state = np.zeros((0, 4), np.float32), None
    for embedding in np.random.default_rng(0).normal(9, 1, (14, 4)).astype(np.float32):
        distances, memory = ngu.visit(memory, embedding)
        reward, state = rlax.episodic_memory_intrinsic_rewards(
            embedding[None], ngu.NEIGHBOURS, 1.0, state, max_memory_size=32
        )
        if len(distances) == ngu.NEIGHBOURS:  # with fewer, rlax makes up neighbours of zeros
            # It sums negated distances, and adds 0.001 to their mean.
            mean = -float(state.distance_sum / state.distance_count + 0.001)
            assert ngu.episodic_reward(distances / mean) == approx(float(reward[0]), rel=1e-3)
