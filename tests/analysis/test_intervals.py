"""Intervals against SciPy, closed forms and seeded simulations."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.gate_intervals import EPISODES, cases, coverage
from evalsvc.analysis.scores.contrast import mean_estimate
from evalsvc.analysis.scores.intervals import mean_interval, ratio_interval, student_interval
from evalsvc.analysis.scores.ranges import UNBOUNDED

SCORES = st.lists(st.integers(-100, 100), min_size=2, max_size=30, unique=True)
LIMITS = st.sampled_from([UNBOUNDED, (-100, 100), (-100, math.inf), (-math.inf, 100)])
CASES = {f"{case.name} in {case.limits}": case for case in cases()}


def interval(scores, limits=UNBOUNDED, distinct=None):
    flags = np.arange(len(scores)) < (distinct or len(scores))
    return mean_interval(np.array(scores, float), flags, limits)


@pytest.mark.parametrize(("wins", "count"), [(0, 10), (1, 10), (10, 10), (15, 30), (99, 100)])
def test_wins_and_losses_get_clopper_and_pearsons_interval(wins, count):
    expected = stats.binomtest(wins, count).proportion_ci()
    assert interval(np.arange(count) < wins, (0, 1)) == pytest.approx(tuple(expected), abs=0.002)


def test_the_ends_are_quantiles_of_the_mean_under_random_weights():
    scores, rng = [3, 40, 41, 77, 90, 95], np.random.default_rng(0)
    weights = rng.dirichlet(np.ones(7), 200_000)
    expected = [np.quantile(weights @ [*scores, end], q) for end, q in ((0, 0.025), (100, 0.975))]
    assert interval(scores, (0, 100)) == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize("episodes", EPISODES)
@pytest.mark.parametrize("name", CASES)
def test_intervals_hold_the_true_mean(name, episodes):
    found, (low, high) = coverage(CASES[name], episodes, 3000), CASES[name].limits
    assert found.ours >= (0.91 if "Lognormal" in name else 0.94)
    assert found.width < (4.5 if "2%" in name else 2.1 if "LunarLander" in name else 1.6)
    assert math.isfinite(high - low) or CASES[name].lapse or found.ours < 0.97


@given(SCORES, LIMITS, st.data())
def test_an_interval_holds_its_mean_within_its_limits_and_copies_never_narrow_it(
    scores, limits, data
):
    low, high = interval(scores, limits)
    copied = scores + data.draw(st.lists(st.sampled_from(scores), max_size=200))
    copied_low, copied_high = interval(copied, limits, len(scores))
    assert limits[0] <= low < np.mean(scores) < high <= limits[1]
    assert limits[0] <= copied_low < np.mean(copied) < copied_high <= limits[1]
    assert copied_high - copied_low >= high - low - 1e-9


@pytest.mark.parametrize("score", [0, 0.1, 500])
def test_equal_scores_never_give_a_point(score):
    low, high = interval([score] * 10, (0, 500))
    assert high - low == pytest.approx(500 * (1 - 0.025**0.1), rel=0.01)
    assert interval([score] * 10) == interval([score] * 10, (0, math.inf)) == (None, None)
    steps = np.arange(1.0, 11)
    assert ratio_interval(score * steps, steps, np.ones(10, bool)) == (None, None)
    assert mean_estimate([score] * 5, range(5)).ci_low is None


def test_a_limit_that_a_score_has_passed_is_not_used():
    assert interval([-50, 3, 9], (0, 10))[0] == interval([-50, 3, 9])[0]


@given(SCORES)
def test_students_interval_is_scipys_and_symmetric_scores_get_it(scores):
    both = np.array([*scores, *(-score for score in scores)], float)
    expected = tuple(stats.ttest_1samp(both, 0).confidence_interval())
    assert student_interval(both, np.ones(len(both)), np.ones(len(both), bool)) == pytest.approx(
        expected
    )
    assert interval(both) == pytest.approx(expected)


def test_a_mean_over_training_runs_stays_within_its_limits():
    assert mean_estimate([20, 500, 490], range(3), (0, 500)).ci_high == 500


def test_one_distinct_episode_has_no_interval():
    assert ratio_interval(np.ones(3), np.ones(3), np.array([True, False, False])) == (None, None)


@pytest.mark.parametrize(
    ("shape", "mean", "least"), [("normal", 0, 0.93), ("lognormal", 1.649, 0.91)]
)
def test_the_gap_interval_holds_the_truth_although_states_are_correlated(shape, mean, least):
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        steps = rng.integers(100, 1000, 30).astype(float)
        low, high = ratio_interval(steps * getattr(rng, shape)(size=30), steps, np.ones(30, bool))
        held += low < mean < high
    assert least < held / 1000 < 0.98
