"""A betting test of whether a mean is above or below zero, valid however often one looks.

Several bets each stake a fixed share of what the worst possible episode would cost. If the mean
is on the other side, their total wealth is a supermartingale, so by Ville's inequality it ever
reaches 1 / alpha with probability at most alpha (Waudby-Smith and Ramdas, arXiv 2010.09686).
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from evalsvc.analysis.scores.ranges import Range, widened
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.verdict import Outcome

STAKES = np.array([1, 0.7, 0.5, 0.3, 0.15, 0.07, 0.03, 0.01])[:, None]
# Scores usually vary far less than their range allows, and then the boldest bet wins soonest.
WEIGHTS = np.array([0.5, 0.1, 0.1, 0.08, 0.07, 0.06, 0.05, 0.04])[:, None]
CERTAIN = math.log(1e300)
FURTHEST_FORECAST = 500_000
FORECAST_CHANCE = 0.9
FORECAST_LEVELS = (np.arange(100) + 0.5) / 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim:
    """mean(candidate) >= mean(baseline) - share * |mean(baseline)| - points.

    A minimum score is the claim against a baseline of zeros, with `points` its negative.
    """

    points: float = 0.0
    share: float = 0.0
    paired: bool
    score_range: Range
    """Of one episode of either agent. The test widens it if a score leaves it."""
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
    score_range: Range
    """The claim's, widened to hold every score up to the outcome."""


def decide(claim: Claim, candidate: Doubles, baseline: Doubles) -> Decision:
    """Test `claim` on at least one pair of scores, in the order in which they were drawn.

    A score outside the range shows that the bets were too bold. They are then all made again,
    from the first pair, on a range that holds it.
    """
    scores, earliest = np.stack([candidate, baseline] if claim.paired else [candidate]), 1
    while True:
        low, high = claim.score_range
        outside = np.flatnonzero(((scores < low) | (scores > high)).any(axis=0))
        inside = int(outside[0]) if len(outside) else len(candidate)
        if inside:
            decision = _decide(claim, candidate[:inside], baseline[:inside], earliest)
            if decision.outcome != "undecided" or not len(outside):
                return decision
        wider = widened(claim.score_range, scores[:, inside].tolist())
        claim, earliest = replace(claim, score_range=wider), inside + 1


def forecast(
    claim: Claim, candidate: Doubles, baseline: Doubles, *, cautious: bool = True
) -> int | None:
    """How many more pairs settle an undecided claim nine times in ten; None if too many.

    The pairs so far leave the true mean unsure, and those to come add luck of their own, so each
    bet's growth is taken across Student's distribution. Unless `cautious`, it goes on as it has.
    """
    count = len(candidate)
    luck = stdtrit(max(count - 1, 1), FORECAST_LEVELS) if cautious else np.zeros(1)
    log_factors = _log_factors(claim, candidate, baseline)
    ruined = np.isinf(log_factors).any(axis=-1, keepdims=True)
    log_factors = np.where(ruined, 0, log_factors)
    growth = np.where(ruined, -np.inf, log_factors.mean(axis=-1, keepdims=True))
    swing = luck * log_factors.std(axis=-1, ddof=int(count > 1), keepdims=True)
    swing[1:] *= -1  # luck that helps the bets for the claim harms those against it

    def settles(more: int) -> bool:
        unsure = more * math.sqrt(1 / count + 1 / more)
        up, *downs = _wealth((count + more) * growth + unsure * swing)
        settled = (up >= 1 / claim.pass_alpha) | (np.minimum(*downs) >= 1 / claim.fail_alpha)
        return bool(settled.mean() >= FORECAST_CHANCE)

    more = bisect_left(range(FURTHEST_FORECAST), True, 1, key=settles)
    if claim.population:
        return min(more, claim.population - count)
    return more if more < FURTHEST_FORECAST else None


def _decide(claim: Claim, candidate: Doubles, baseline: Doubles, earliest: int) -> Decision:
    up, *downs = _wealth(_log_factors(claim, candidate, baseline).cumsum(axis=-1))
    down = np.minimum(*downs)
    fails = down >= 1 / claim.fail_alpha
    known = np.flatnonzero((up >= 1 / claim.pass_alpha) | fails)
    known = known[known + 1 >= earliest]
    count = int(known[0]) + 1 if len(known) else len(candidate)
    outcome: Outcome = "undecided"
    if count == claim.population:
        holds = candidate.mean() >= threshold(claim, float(baseline.mean()))
        outcome = "pass" if holds else "fail"
    elif len(known):
        outcome = "fail" if fails[count - 1] else "pass"
    return Decision(
        outcome=outcome,
        episodes=count,
        exact=count == claim.population,
        pass_evidence=float(up[count - 1]),
        fail_evidence=float(down[count - 1]),
        score_range=claim.score_range,
    )


def threshold(claim: Claim, baseline_mean: float) -> float:
    """The lowest mean that the claim allows."""
    return baseline_mean - claim.share * abs(baseline_mean) - claim.points


def _log_factors(claim: Claim, candidate: Doubles, baseline: Doubles) -> Doubles:
    """What each pair does to each bet, [3, bets, pairs]: for the claim, then twice against it."""
    # The claim holds if it holds with either sign of the baseline's mean, so the percent margin
    # is never estimated: pass by betting on one contrast at a time, fail by refuting both.
    (up_positive, down_positive), (up_negative, down_negative) = (
        _returns(claim, candidate, baseline, 1 - sign * claim.share) for sign in (1, -1)
    )
    was_positive = (_before(baseline) >= 0) & (claim.score_range[1] > 0)
    up = np.where(was_positive, up_positive, up_negative)
    returns = np.stack([up, down_positive, down_negative])[:, None]
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.maximum(1 + STAKES * returns, 0)))


def _returns(
    claim: Claim, candidate: Doubles, baseline: Doubles, weight: float
) -> tuple[Doubles, Doubles]:
    """Each pair's gain over the worst loss that it could bring, for and against one contrast."""
    contrast = candidate - weight * baseline + claim.points
    weighted = [weight * end * claim.paired for end in claim.score_range]
    lowest = claim.score_range[0] - max(weighted) + claim.points
    highest = claim.score_range[1] - min(weighted) + claim.points
    # Without replacement, a mean of zero overall fixes the mean of the episodes still unplayed.
    fair = np.zeros(len(contrast))
    if claim.population:
        fair = -_before(contrast) / (claim.population - np.arange(len(contrast)))
    # The nudge lets the lowest possible score meet a limit that equals it.
    up = (contrast - fair + 1e-9) / np.maximum(fair - lowest, 1e-12)
    return up, (fair - contrast) / np.maximum(highest - fair, 1e-12)


def _before(values: Doubles) -> Doubles:
    """The sum of the values before each one."""
    return np.concatenate([[0.0], np.cumsum(values[:-1])])


def _wealth(log_totals: Doubles) -> Doubles:
    """Of all the bets together, from [3, bets, moments]."""
    return np.asarray((np.exp(np.minimum(log_totals, CERTAIN)) * WEIGHTS).sum(axis=1))
