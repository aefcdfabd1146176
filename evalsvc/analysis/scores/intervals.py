"""95% intervals over episodes, some of which may be copies of one another."""

import math
from collections.abc import Callable

import numpy as np

from evalsvc.analysis.scores.ranges import UNBOUNDED, Range
from evalsvc.spec.episode import Doubles, Flags

Interval = tuple[float, float] | tuple[None, None]
Ends = tuple[Doubles, Doubles]
NORMAL_95 = 1.959963984540054
EDGEWORTH = (2 * NORMAL_95**2 + 1) / 6
"""How far the ends of a t interval move, to first order, for each unit of the mean's skewness."""
ROUNDING = 1e-12


def mean_interval(
    scores: Doubles, distinct: Flags, limits: Range = UNBOUNDED, lapse: float | None = None
) -> Interval:
    """For the mean of scores that stay within `limits`. A limit that they pass is not used."""
    low = limits[0] if limits[0] <= scores.min() else -math.inf
    high = limits[1] if limits[1] >= scores.max() else math.inf
    if len(scores) < 2 or not (math.isfinite(high - low) or np.ptp(scores)):
        return None, None
    return _without_credit_for_copies(
        lambda among: mean_ends(scores[among], (low, high), lapse),
        scores.mean(),
        distinct,
        (low, high),
    )


def ratio_interval(totals: Doubles, weights: Doubles, distinct: Flags) -> Interval:
    """For sum(totals) / sum(weights), with whole episodes as the units and no known limits."""
    if distinct.sum() < 2:
        return None, None
    return _without_credit_for_copies(
        lambda among: _skewed_t(totals[among], weights[among]),
        totals.sum() / weights.sum(),
        distinct,
        UNBOUNDED,
    )


def student_interval(totals: Doubles, weights: Doubles, distinct: Flags) -> Interval:
    """Student's, which is for means over training runs, and which records of format 1 hold."""
    count = int(distinct.sum())
    if count < 2:
        return None, None
    spread = max(
        _residuals(totals[among], weights[among]).std(ddof=1) for among in (distinct, slice(None))
    )
    reach = student_t(count - 1) * spread / math.sqrt(count)
    centre = totals.sum() / weights.sum()
    return float(centre - reach), float(centre + reach)


def mean_ends(scores: Doubles, limits: Range, lapse: float | None = None) -> Ends:
    """The interval's ends for each row of independent [..., episodes] scores.

    With no lower limit, it allows for an unseen episode that scores `lapse`.
    """
    low, high = limits

    def unlimited(side: int) -> Doubles:
        return _skewed_t(scores, np.ones_like(scores))[side]

    lower = low + _dirichlet_bound(scores - low) if math.isfinite(low) else unlimited(0)
    if lapse is not None and not math.isfinite(low):
        worst = np.minimum(scores.min(-1), lapse)
        lower = np.minimum(lower, worst + _dirichlet_bound(scores - worst[..., None]))
    return lower, high - _dirichlet_bound(high - scores) if math.isfinite(high) else unlimited(1)


def _without_credit_for_copies(
    ends: Callable[[Flags | slice], Ends], centre: float, distinct: Flags, limits: Range
) -> Interval:
    """Copies say how likely an episode is, but leave the interval as wide as it is without them."""
    low, high = map(float, ends(slice(None)))
    if high - low <= ROUNDING * abs(centre):
        return None, None
    if not distinct.all():
        width = max(high - low, float(np.ptp(ends(distinct))))
        low = centre - (centre - low) * width / (high - low)
        low = max(limits[0], min(low, limits[1] - width))
        high = min(limits[1], low + width)
    return float(low), float(high)


def _residuals(totals: Doubles, weights: Doubles) -> Doubles:
    """What each episode adds to the ratio's error; their mean is zero."""
    ratio = totals.sum(-1, keepdims=True) / weights.sum(-1, keepdims=True)
    return np.asarray((totals - ratio * weights) / weights.mean(-1, keepdims=True))


def _skewed_t(totals: Doubles, weights: Doubles) -> Ends:
    """Student's interval, reaching further on the side of the longer tail."""
    count, residuals = totals.shape[-1], _residuals(totals, weights)
    spread = residuals.std(-1, keepdims=True)
    skew = ((residuals / np.where(spread, spread, 1)) ** 3).mean(-1) / math.sqrt(count)
    # A small sample shows too little of a long tail. These factors are the least that keep the
    # coverage of lognormal scores above 92% in `benchmarks.gate_intervals`.
    longer, shorter = EDGEWORTH * (1 + 30 / max(count, 10)), EDGEWORTH / 2
    down, up = (
        student_t(count - 1) + np.where(lean > 0, longer, shorter) * lean for lean in (-skew, skew)
    )
    centre, error = totals.sum(-1) / weights.sum(-1), spread[..., 0] / math.sqrt(count - 1)
    return centre - down * error, centre + up * error


def _dirichlet_bound(heights: Doubles) -> Doubles:
    """Gaffke's 97.5% lower bound on the mean of values that cannot be negative.

    One unseen episode is put at zero, and the bound is the 2.5% point of the mean under uniform
    random weights. On wins and losses it is Clopper and Pearson's. A saddlepoint approximation
    finds that point with no random numbers, so that `verify` gets it again anywhere.
    """
    scale = heights.max(-1, keepdims=True)
    points = np.insert(heights / np.where(scale, scale, 1), 0, 0, axis=-1)
    points[..., 1:] += scale == 0  # the bound is then scaled to zero, whatever the points
    near, far = np.full(scale.shape, -20.0), np.full(scale.shape, 10.0)
    for _ in range(45):
        middle = (near + far) / 2
        shifted = points + np.exp(middle)
        harmonic = 1 / (1 / shifted).mean(-1, keepdims=True)
        tilt = harmonic / shifted
        root = np.sqrt(-2 * np.log(tilt).sum(-1, keepdims=True))
        wald = np.sqrt(((1 - tilt) ** 2).sum(-1, keepdims=True))
        too_low = root + np.log(wald / root) / root > NORMAL_95
        near, far = np.where(too_low, middle, near), np.where(too_low, far, middle)
    return np.asarray(scale * (harmonic - np.exp(middle)))[..., 0]


def student_t(freedom: float) -> float:
    from scipy.special import stdtrit  # not before the first episode, as it takes 0.2 s

    return float(stdtrit(freedom, 0.975))
