"""The charts of a stored run. SQL does the sums, so memory does not grow with the run."""

import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from evalsvc.playback.run import PREDICTED_RETURN, Playback
from evalsvc.report import charts, theme
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB

CHARTS = ("scores", "returns", "gap", "actions", "calibration")
SAMPLED_STATES = 50_000
STRETCHES = 60


def charts_of(run: Run) -> list[str]:
    """The names of those that this run has the figures for."""
    lacks = {
        "returns": run.gap.mean is None,
        "gap": run.gap.mean is None,
        "calibration": run.diagnostics.calibration_curve is None,
    }
    return [name for name in CHARTS if not lacks.get(name)]


def chart(run: str, name: str, *, db: Path | str = DEFAULT_DB) -> bytes:
    """One chart as PNG."""
    store = Store(Path(db))
    return draw_chart(Playback(store, store.run(run)), name)


def draw_chart(stored: Playback, name: str) -> bytes:
    with theme.themed():
        return theme.encode(chart_figure(stored, name))


def chart_figure(stored: Playback, name: str) -> Figure:
    if name not in (known := charts_of(stored.run)):
        raise BadInput(f"Run {stored.run.run_id} has no chart {name!r}. Use {', '.join(known)}.")
    if name in ("returns", "gap", "actions") and not stored.rows("FROM run_states LIMIT 1"):
        raise stored.lacks_states()
    run = stored.run
    if name == "returns":
        return charts.return_chart(run, _sample(stored))
    if name == "gap":
        return charts.gap_chart(run, _stretches(stored))
    if name == "actions":
        counts = dict(stored.rows("SELECT action, count(*) FROM run_states GROUP BY action"))
        used = [counts.get(action, 0) for action in range(len(run.action_names))]
        return charts.action_chart(run, np.array(used))
    if name == "calibration":
        return charts.calibration_chart(run.diagnostics.calibration_curve or ())
    return charts.score_chart(run)


def _sample(stored: Playback) -> charts.Columns:
    rows = stored.rows(
        f"SELECT {PREDICTED_RETURN}, mc_return FROM run_states WHERE in_gap "
        f"ORDER BY hash(episode, step), episode, step LIMIT {SAMPLED_STATES}"
    )
    return dict(zip(("q", "mc_return"), np.array(rows).T, strict=True))


def _stretches(stored: Playback) -> charts.Columns:
    longest = max(episode.steps - episode.stalled_steps for episode in stored.run.episodes)
    rows = stored.rows(
        f"""
        SELECT avg(step), avg(gap), quantile_cont(gap, 0.1), quantile_cont(gap, 0.9), count(*)
        FROM (
            SELECT step // $width AS stretch, avg(step) AS step,
                avg({PREDICTED_RETURN} - mc_return) AS gap
            FROM run_states WHERE in_gap GROUP BY episode, stretch
        ) GROUP BY stretch ORDER BY stretch
        """,
        width=math.ceil(longest / STRETCHES),
    )
    return dict(zip(("step", "mean", "low", "high", "episodes"), np.array(rows).T, strict=True))
