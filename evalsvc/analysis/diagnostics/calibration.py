"""How well predicted return distributions match the returns that followed."""

from typing import Any

import numpy as np

from evalsvc.analysis.diagnostics.totals import Mean
from evalsvc.spec.episode import AnalysedEpisode, Doubles, Floats
from evalsvc.spec.network import Head
from evalsvc.spec.results.diagnostics import CALIBRATION_LEVELS

LEVELS = np.array(CALIBRATION_LEVELS)
GROUPS = 509
RESAMPLES = 1000


def categorical_scores(
    masses: Floats, support: Doubles, returns: Doubles
) -> tuple[Doubles, Doubles]:
    """Per state: the chance that the randomised PIT is under each level [T, L], and CRPS [T]."""
    rows = np.arange(len(returns))
    atom = np.searchsorted((support[1:] + support[:-1]) / 2, returns)
    cumulative = masses.cumsum(axis=1, dtype=np.float64)
    mass = np.maximum(masses[rows, atom], 1e-12)
    below = cumulative[rows, atom] - mass
    # The expectation over the PIT's random draw, so that no seed is needed.
    under = np.clip((LEVELS - below[:, None]) / mass[:, None], 0, 1)
    widths, steps = np.diff(support), cumulative[:, :-1]
    before = np.clip(returns[:, None] - support[:-1], 0, widths)
    inside = (steps**2 * before + (1 - steps) ** 2 * (widths - before)).sum(axis=1)
    return under, inside + np.abs(returns - returns.clip(support[0], support[-1]))


def quantile_scores(quantiles: Floats, taus: Doubles, returns: Doubles) -> tuple[Doubles, Doubles]:
    """Per state: whether the return is under each level's quantile [T, L], and CRPS [T]."""
    ordered, taus = np.sort(quantiles, axis=1), np.sort(taus)
    weights = np.array([np.interp(LEVELS, taus, row) for row in np.eye(len(taus))])
    errors = returns[:, None] - ordered
    pinball = errors * (taus - (errors < 0))
    return (returns[:, None] <= ordered @ weights).astype(np.float64), 2 * pinball.mean(axis=1)


class Calibration:
    """Totals over the states that count towards the gap, for the action that was taken."""

    def __init__(self, head: Head) -> None:
        self._categorical = head.kind == "categorical"
        self._atoms = np.array(head.support or head.taus)
        self._under = np.zeros((GROUPS, len(LEVELS)))
        self._states = np.zeros(GROUPS)
        self._crps = Mean()
        self._edge_mass = Mean()

    def add(self, analysed: AnalysedEpisode) -> None:
        predicted, kept = analysed.episode.taken_distribution, analysed.in_gap
        if predicted is None:
            return
        if self._categorical:
            self._edge_mass.add((predicted[:, 0] + predicted[:, -1])[~analysed.stalled])
        scores = categorical_scores if self._categorical else quantile_scores
        under, crps = scores(predicted[kept], self._atoms, analysed.mc_return[kept])
        # Grouping by trace keeps memory flat, and duplicates never narrow the interval.
        group = int(analysed.episode.trace_sha256[:8], 16) % GROUPS
        self._under[group] += under.sum(axis=0)
        self._states[group] += len(under)
        self._crps.add(crps)

    def figures(self, *, returns_known: bool) -> dict[str, Any]:
        """The calibration fields of `Diagnostics`."""
        figures: dict[str, Any] = {"edge_mass": self._edge_mass.value}
        used = self._states > 0
        if not returns_known or not used.any():
            return figures
        under, states = self._under[used], self._states[used]
        curve = under.sum(axis=0) / states.sum()
        figures |= {
            "calibration_curve": tuple(curve.tolist()),
            "calibration_error": float(np.abs(curve - LEVELS).mean()),
            "crps": self._crps.value,
        }
        if (groups := len(states)) > 1:
            draws = np.random.default_rng(0).multinomial(groups, [1 / groups] * groups, RESAMPLES)
            errors = np.abs(draws @ under / (draws @ states)[:, None] - LEVELS).mean(axis=1)
            low, high = np.quantile(errors, [0.025, 0.975]).tolist()
            if not np.isclose(low, high):  # episodes that happen to agree do not make it exact
                figures |= {"calibration_ci_low": low, "calibration_ci_high": high}
        return figures
