"""95% intervals over episodes, some of which may be copies of one another."""

import math

import numpy as np

from evalsvc.spec.episode import Doubles, Flags


def ratio_interval(
    totals: Doubles, weights: Doubles, distinct: Flags
) -> tuple[float, float] | tuple[None, None]:
    """Student's interval for sum(totals) / sum(weights), with whole episodes as the units.

    Copies weigh in the estimate, since they say how likely an episode is, but never narrow the
    interval: only distinct episodes count towards its sample size, or lower its spread.
    """
    count = int(distinct.sum())
    if count < 2:
        return None, None

    def spread(among: Flags | slice) -> float:
        residuals = totals[among] - totals[among].sum() / weights[among].sum() * weights[among]
        return float(residuals.std(ddof=1) / weights[among].mean())

    error = max(spread(distinct), spread(slice(None))) / np.sqrt(count)
    centre, reach = totals.sum() / weights.sum(), _student_95(count - 1) * error
    return float(centre - reach), float(centre + reach)


def _student_95(freedom: int) -> float:
    """The two-sided 95% point, by integrating the density: SciPy would add 0.2 s to every run."""
    edges, width = np.linspace(0, 13, 2**15 + 1, retstep=True)
    log_peak = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)
    log_fall = (freedom + 1) / 2 * np.log1p((edges[1:] - width / 2) ** 2 / freedom)
    masses = np.exp(log_peak - log_fall) / math.sqrt(freedom * math.pi) * width
    return float(np.interp(0.475, masses.cumsum(), edges[1:]))
