"""95% intervals over episodes, some of which may be copies of one another."""

import numpy as np

from evalsvc.spec.episode import Doubles, Flags


def ratio_interval(
    totals: Doubles, weights: Doubles, distinct: Flags
) -> tuple[float, float] | tuple[None, None]:
    """Student's interval for sum(totals) / sum(weights), with whole episodes as the units.

    Copies weigh in the estimate, since they say how likely an episode is, but never narrow the
    interval: only distinct episodes count towards its sample size, or lower its spread.
    """
    from scipy.special import stdtrit  # 0.15 s, which can pass while episodes are played

    count = int(distinct.sum())
    if count < 2:
        return None, None

    def spread(among: Flags | slice) -> float:
        residuals = totals[among] - totals[among].sum() / weights[among].sum() * weights[among]
        return float(residuals.std(ddof=1) / weights[among].mean())

    error = max(spread(distinct), spread(slice(None))) / np.sqrt(count)
    centre, reach = totals.sum() / weights.sum(), stdtrit(count - 1, 0.975) * error
    return float(centre - reach), float(centre + reach)
