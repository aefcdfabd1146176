"""Bounds the true mean of a figure that the environment reports, on a fixed number of episodes."""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaincinv, ndtri

from evalsvc.analysis.scores.info import is_rate
from evalsvc.analysis.scores.intervals import NORMAL_95, mean_ends
from evalsvc.analysis.scores.ranges import UNBOUNDED
from evalsvc.gating.score_rule import unseen_rate
from evalsvc.spec.episode import Doubles
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Outcome, RuleResult

FEWEST_EPISODES = 10
"""For a figure that is not a rate, whose interval rests on the spread that was seen."""


def check_info(run: Run, options: GateOptions, *, stopped: bool) -> Iterator[RuleResult]:
    """Any of these rules can fail the gate, so they share alpha for failing."""
    alphas = options.alpha, options.alpha / max(1, len(options.min_info) + len(options.max_info))
    for side, limits in (("min", options.min_info), ("max", options.max_info)):
        for key, limit in limits.items():
            values = np.array([one.info[key] for one in run.episodes if key in one.info])
            outcome: Outcome = "undecided"
            if stopped:
                reason = "Play stopped because another rule failed."
            elif missing := len(run.episodes) - len(values):
                reason = f"{missing} episodes gave no {key}. Report it at the end of each."
            else:
                outcome, reason = _judge(key, values, side == "min", limit, alphas)
            yield RuleResult(
                rule=f"{side}-info {key}",
                outcome=outcome,
                reason=reason,
                value=values.mean(),
                limit=limit,
            )


def _judge(
    key: str, values: Doubles, is_floor: bool, limit: float, alphas: tuple[float, float]
) -> tuple[Outcome, str]:
    holds, broken = ("at least", "below") if is_floor else ("at most", "over")
    low, high = bounds(values, *(alphas if is_floor else alphas[::-1]))
    if len(values) < FEWEST_EPISODES and (limit <= 0 if is_floor else limit >= 1):
        low, high = UNBOUNDED  # Any rate would pass, so it is a count that has been 0 or 1 so far.
    seen = f"{values.mean():.4g} over {len(values):,} episodes"
    passes, fails = (low >= limit, high < limit) if is_floor else (high <= limit, low > limit)
    if not (passes or fails):
        return "undecided", (
            f"Cannot yet tell whether the mean of {key} is {holds} {limit:g}: {seen}, with bounds "
            f"of {low:.4g} and {high:.4g}. Raise --episodes."
        )
    reason = (
        f"The mean of {key} is {holds if passes else broken} {limit:g}, "
        f"with {100 - 100 * alphas[0]:g}% confidence: {seen}."
    )
    if low == high:
        rate = 100 * unseen_rate(len(values), alphas[0])
        reason += f" All were equal, which rules out another value in more than {rate:.3g}%."
    return "pass" if passes else "fail", reason


def bounds(values: Doubles, low_alpha: float, high_alpha: float) -> tuple[float, float]:
    """One-sided. For a rate they are Clopper and Pearson's, which are exact."""
    count, total, mean = len(values), values.sum(), float(values.mean())
    if is_rate(values):
        return (
            float(betaincinv(total, count - total + 1, low_alpha)) if total else 0.0,
            float(betaincinv(total + 1, count - total, 1 - high_alpha)) if total < count else 1.0,
        )
    if count < FEWEST_EPISODES:
        return UNBOUNDED
    if not np.ptp(values):
        return float(values[0]), float(values[0])
    # The 95% interval, widened for an alpha below that of its ends.
    low, high = (
        mean + (float(end) - mean) * max(1, -ndtri(alpha) / NORMAL_95)
        for end, alpha in zip(mean_ends(values, UNBOUNDED), (low_alpha, high_alpha), strict=True)
    )
    return low, high
