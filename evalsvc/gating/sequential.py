"""A betting test of whether a mean is above or below zero, valid however often one looks.

Several bets each stake a fixed share of what the worst possible episode would cost. If the mean
is on the other side, their total wealth is a supermartingale, so by Ville's inequality it ever
reaches 1 / alpha with probability at most alpha (Waudby-Smith and Ramdas, arXiv 2010.09686).
"""

import math
from dataclasses import dataclass

import numpy as np

from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.verdict import Outcome

STAKES = np.array([1, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03, 0.01])
# Scores usually vary far less than their range allows, and then the boldest bet wins soonest.
LOG_WEIGHTS = np.log([0.5, 0.1, 0.1, 0.08, 0.07, 0.06, 0.05, 0.04])
CERTAIN = math.log(1e300)
FORECAST_HORIZONS = np.unique(np.geomspace(1, 5e5, 700).round())


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """mean(candidate) >= mean(baseline) - share * |mean(baseline)| - points.

    A minimum score is the claim against a baseline of zeros, with `points` its negative.
    """

    points: float = 0.0
    share: float = 0.0
    candidate_range: tuple[float, float]
    baseline_range: tuple[float, float]
    pass_alpha: float
    fail_alpha: float
    population: int | None = None
    """The number of equally likely episodes, where each is drawn at most once."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    outcome: Outcome
    episodes: int
    """The first count at which the outcome was known; all of them if it is not."""
    exact: bool
    pass_evidence: float
    fail_evidence: float
    more_episodes: int | None
    """If the scores go on as they have. None when decided, or when no count would do."""


def decide(claim: Claim, candidate: Doubles, baseline: Doubles) -> Decision:
    """Test `claim` on at least one pair of scores, in the order in which they were drawn."""
    # The claim holds if it holds with either sign of the baseline's mean, so the percent margin
    # is never estimated: pass by betting on one contrast at a time, fail by refuting both.
    (up_positive, down_positive), (up_negative, down_negative) = (
        _log_factors(claim, candidate, baseline, 1 - sign * claim.share) for sign in (1, -1)
    )
    was_positive = _before(baseline) >= 0 if claim.baseline_range[1] > 0 else np.array([False])
    up = np.where(was_positive[:, None], up_positive, up_negative)
    pass_wealth = _log_wealth(up)
    fail_wealth = np.minimum(_log_wealth(down_positive), _log_wealth(down_negative))
    pass_goal, fail_goal = -math.log(claim.pass_alpha), -math.log(claim.fail_alpha)

    known = np.flatnonzero((pass_wealth >= pass_goal) | (fail_wealth >= fail_goal))
    count = int(known[0]) + 1 if len(known) else len(candidate)
    holds = candidate.mean() >= threshold(claim, float(baseline.mean()))
    exact, more = count == claim.population, None
    if exact:
        outcome: Outcome = "pass" if holds else "fail"
    elif len(known):
        outcome = "fail" if fail_wealth[count - 1] >= fail_goal else "pass"
    else:
        outcome = "undecided"
        down = down_positive if baseline.mean() >= 0 else down_negative
        more = _forecast(up, pass_goal) if holds else _forecast(down, fail_goal)
        if claim.population:
            more = min(more or claim.population, claim.population - count)
    return Decision(
        outcome=outcome,
        episodes=count,
        exact=exact,
        pass_evidence=math.exp(min(pass_wealth[count - 1], CERTAIN)),
        fail_evidence=math.exp(min(fail_wealth[count - 1], CERTAIN)),
        more_episodes=more,
    )


def threshold(claim: Claim, baseline_mean: float) -> float:
    """The lowest mean that the claim allows."""
    return baseline_mean - claim.share * abs(baseline_mean) - claim.points


def _log_factors(
    claim: Claim, candidate: Doubles, baseline: Doubles, weight: float
) -> tuple[Doubles, Doubles]:
    """What each pair does to each bet [pairs, bets], for and against one contrast's mean."""
    contrast = candidate - weight * baseline + claim.points
    weighted = [weight * end for end in claim.baseline_range]
    lowest = claim.candidate_range[0] - max(weighted) + claim.points
    highest = claim.candidate_range[1] - min(weighted) + claim.points
    # Without replacement, a mean of zero overall fixes the mean of the episodes still unplayed.
    fair = np.zeros(len(contrast))
    if claim.population:
        fair = -_before(contrast) / (claim.population - np.arange(len(contrast)))
    # The nudge lets the lowest possible score meet a limit that equals it.
    return _bet(contrast - fair + 1e-9, fair - lowest), _bet(fair - contrast, highest - fair)


def _bet(gain: Doubles, worst_loss: Doubles) -> Doubles:
    # A loss beyond the range is not clipped: it ruins the bets that could not cover it.
    with np.errstate(divide="ignore"):
        stake = STAKES / np.maximum(worst_loss, 1e-12)[:, None]
        return np.log(np.maximum(1 + stake * gain[:, None], 0))  # type: ignore[no-any-return]


def _before(values: Doubles) -> Doubles:
    """The sum of the values before each one."""
    return np.concatenate([[0.0], np.cumsum(values[:-1])])


def _log_wealth(log_factors: Doubles) -> Doubles:
    return np.logaddexp.reduce(LOG_WEIGHTS + np.cumsum(log_factors, axis=0), axis=1)  # type: ignore[no-any-return]


def _forecast(log_factors: Doubles, goal: float) -> int | None:
    totals = (len(log_factors) + FORECAST_HORIZONS)[:, None] * log_factors.mean(axis=0)
    enough = np.logaddexp.reduce(LOG_WEIGHTS + totals, axis=1) >= goal
    return int(FORECAST_HORIZONS[enough.argmax()]) if enough.any() else None
