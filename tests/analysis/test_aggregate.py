"""Aggregates against SciPy, and against figures that rliable 1.2.0 gave for these tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from evalsvc.analysis.scores import aggregate

_rng = np.random.default_rng(7)
FIVE_RUNS = _rng.lognormal(0, 0.8, (5, 4)).round(2)
SEVEN_RUNS = _rng.lognormal(0.3, 0.8, (7, 4)).round(2)
SOME_OVER_ONE = np.array([[1, 9, 14], [4, 5, 2], [3, 12, 8], [0, 7, 8], [6, 6, 21]]) / 10
TABLES = arrays(float, st.tuples(st.integers(1, 7), st.just(3)), elements=st.integers(-4, 4))


@pytest.mark.parametrize(
    ("statistic", "tables", "expected"),
    [
        (aggregate.iqm, [FIVE_RUNS], (0.808, 0.599, 1.048)),
        (aggregate.median, [FIVE_RUNS], (0.833, 0.650, 1.042)),
        (aggregate.mean, [FIVE_RUNS], (0.9335, 0.699, 1.183)),
        (aggregate.iqm, [SEVEN_RUNS], (1.142857, 0.878, 1.408)),
        (aggregate.median, [SEVEN_RUNS], (1.24, 0.985, 1.611)),
        (aggregate.optimality_gap, [SOME_OVER_ONE], (0.406667, 0.293, 0.533)),
        (aggregate.improvement, [SEVEN_RUNS, FIVE_RUNS], (0.607143, 0.436, 0.771)),
    ],
)
def test_estimates_match_rliable(statistic, tables, expected):
    estimate = aggregate.stratified_estimate(statistic, *tables)
    low, high = aggregate.percentile_interval(statistic, tuple(tables))
    assert estimate.value == pytest.approx(expected[0], abs=1e-6)
    assert (low, high) == pytest.approx(expected[1:], abs=0.012)
    assert estimate.ci_low < low < high < estimate.ci_high


def test_with_many_seeds_the_interval_is_rliables():
    table = np.random.default_rng(0).lognormal(0, 0.8, (100, 4))
    estimate = aggregate.stratified_estimate(aggregate.iqm, table, resamples=500)
    expected = aggregate.percentile_interval(aggregate.iqm, (table,), 500)
    assert (estimate.ci_low, estimate.ci_high) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("seeds", "games"), [(3, 1), (5, 1), (3, 3), (3, 10)])
@pytest.mark.parametrize("statistic", [aggregate.mean, aggregate.iqm, aggregate.median])
def test_few_seeds_cover_about_95_percent(statistic, seeds, games):
    means, spreads = np.linspace(0.3, 1.2, games), np.linspace(0.15, 0.4, games)
    tables = np.random.default_rng(0).normal(means, spreads, (400, seeds, games))
    truth = statistic(np.random.default_rng(1).normal(means, spreads, (50_000, games)))
    found = [aggregate.stratified_estimate(statistic, table, resamples=200) for table in tables]
    assert 0.92 <= np.mean([one.ci_low <= truth <= one.ci_high for one in found]) <= 0.98


def test_an_interval_holds_only_possible_figures():
    table = np.array([[0.2], [1.5], [2.0]])
    chance = aggregate.stratified_estimate(aggregate.improvement, table, table + 0.1)
    assert (chance.ci_low, chance.ci_high) == (0, 1)
    assert aggregate.stratified_estimate(aggregate.optimality_gap, table).ci_low == 0
    mean = aggregate.stratified_estimate(aggregate.mean, table, ranges=[(0, 2)])
    assert (mean.ci_low, mean.ci_high) == (0, 2)


@given(TABLES, TABLES)
def test_statistics_match_scipy(ours, theirs):
    assert aggregate.iqm(ours) == pytest.approx(stats.trim_mean(ours, 0.25, axis=None))
    wins = stats.mannwhitneyu(ours, theirs, method="asymptotic").statistic
    shares = wins / (len(ours) * len(theirs))
    assert aggregate.improvement(ours, theirs) == pytest.approx(shares.mean())
    assert aggregate.episode_improvement(ours[:, 0], theirs[:, 0]) == pytest.approx(shares[0])


def test_resampling_stays_within_games():
    table = np.array([[0.0, 100], [2, 100]])
    assert aggregate.percentile_interval(aggregate.mean, (table,)) == (50, 51)


def test_runs_that_all_win_do_not_make_the_chance_exact():
    estimate = aggregate.stratified_estimate(aggregate.improvement, FIVE_RUNS + 99, FIVE_RUNS)
    assert (estimate.value, estimate.ci_low) == (1, None)


def test_one_run_has_no_interval():
    assert aggregate.stratified_estimate(aggregate.iqm, FIVE_RUNS[:1]).ci_low is None
