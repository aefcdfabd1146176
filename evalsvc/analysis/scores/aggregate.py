"""Scores over training runs and games, as Agarwal et al. (2021) and their rliable define them."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from evalsvc.analysis.scores.intervals import student_t
from evalsvc.analysis.scores.ranges import UNBOUNDED, Range
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.comparison import Estimate

RESAMPLES = 50_000
CELLS_AT_ONCE = 1 << 21
FARTHEST = 1e150
"""Stands for infinity, which has no difference from itself."""


def iqm(scores: Doubles) -> Doubles:
    """The mean of the middle half of [..., runs, games] scores."""
    ordered = np.sort(scores.reshape(*scores.shape[:-2], -1))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1))


def median(scores: Doubles) -> Doubles:
    """The median over games of the mean over runs."""
    return np.asarray(np.median(scores.mean(axis=-2), axis=-1))


def mean(scores: Doubles) -> Doubles:
    return np.asarray(scores.mean(axis=(-2, -1)))


def optimality_gap(scores: Doubles) -> Doubles:
    """How far normalised scores fall short of 1 on average; those over it count as 1."""
    return 1 - mean(np.minimum(scores, 1))


def share_over(scores: Doubles, level: float) -> Doubles:
    """One point of a performance profile."""
    return mean((scores > level).astype(float))


def improvement(ours: Doubles, theirs: Doubles) -> Doubles:
    """The chance that one of our runs beats one of theirs on a random game; ties count half."""
    signs = np.sign(ours[..., :, None, :] - theirs[..., None, :, :])
    return np.asarray((signs.mean(axis=(-3, -2, -1)) + 1) / 2)


def episode_improvement(ours: Doubles, theirs: Doubles) -> float:
    """`improvement` for two lists of episode scores, which may be far too long to cross."""
    ordered = np.sort(theirs)
    beaten = np.searchsorted(ordered, ours, "left") + np.searchsorted(ordered, ours, "right")
    return float(beaten.mean() / (2 * len(theirs)))


def stratified_estimate(
    statistic: Callable[..., Doubles],
    *tables: Doubles,
    resamples: int = RESAMPLES,
    ranges: Sequence[Range] = (UNBOUNDED,),
) -> Estimate:
    """A statistic of [runs, games] tables, with a 95% interval. `ranges` has each game's."""
    value = float(statistic(*tables))
    if any(len(table) < 2 for table in tables):
        return Estimate(value=value, ci_low=None, ci_high=None)
    low, high = percentile_interval(statistic, tables, resamples)
    if math.isclose(low, high):  # runs that happen to agree do not make the figure exact
        return Estimate(value=value, ci_low=None, ci_high=None)
    stretch = _stretch(statistic, tables)
    low, high = value - stretch * max(value - low, 0), value + stretch * max(high - value, 0)
    # Each statistic is monotone in each table, so its extremes are at the ends of the ranges.
    ends = np.clip(np.transpose(ranges), -FARTHEST, FARTHEST)[:, None]
    extremes = [float(statistic(*corner)) for corner in product(ends, repeat=len(tables))]
    low, high = max(low, min(value, *extremes)), min(high, max(value, *extremes))
    return Estimate(value=value, ci_low=low, ci_high=high)


def percentile_interval(
    statistic: Callable[..., Doubles], tables: tuple[Doubles, ...], resamples: int = RESAMPLES
) -> Range:
    """rliable's: the middle 95% of the figures of runs that are resampled within each game."""
    draws = np.concatenate([statistic(*batch) for batch in _resampled(tables, resamples)])
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(low), float(high)


def _stretch(statistic: Callable[..., Doubles], tables: tuple[Doubles, ...]) -> float:
    """Resampling n runs gives (n - 1) / n of their variance, and takes that as known.

    This undoes both, as Welch's interval does. Wider percentiles could not: they end at the best
    and the worst run, which of three miss the mean one time in four.
    """
    runs = np.array([len(table) for table in tables for _ in table.T])
    parts = np.array([*_variances(statistic, tables)])
    shares = parts / parts.sum() if parts.any() else np.eye(len(runs))[runs.argmin()]
    freedom = 1 / (shares**2 / (runs - 1)).sum()
    return student_t(freedom) / student_t(math.inf) / math.sqrt(shares @ (1 - 1 / runs))


def _variances(statistic: Callable[..., Doubles], tables: tuple[Doubles, ...]) -> Iterator[float]:
    """What each table's runs of each game add, from the figures were each that game's only run."""
    for at, table in enumerate(tables):
        for game in range(table.shape[1]):
            figures, alone = [], table.copy()
            for score in table[:, game]:
                alone[:, game] = score
                figures.append(statistic(*tables[:at], alone, *tables[at + 1 :]))
            yield float(np.var(figures, ddof=1)) / len(table)


def _resampled(tables: tuple[Doubles, ...], resamples: int) -> Iterator[list[Doubles]]:
    rng = np.random.default_rng(0)
    at_once = max(1, CELLS_AT_ONCE // (tables[0].size * len(tables[-1])))
    for done in range(0, resamples, at_once):
        count = min(at_once, resamples - done)
        yield [
            table[rng.integers(len(table), size=(count, *table.shape)), np.arange(table.shape[1])]
            for table in tables
        ]
