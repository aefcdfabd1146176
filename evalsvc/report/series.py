"""Score and gap against training step, by algorithm or tag. Call inside `theme.themed()`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from evalsvc.analysis.scores.contrast import mean_estimate
from evalsvc.analysis.scores.ranges import UNBOUNDED, known_range
from evalsvc.report import theme
from evalsvc.report.charts import DASHED, SIZE
from evalsvc.report.rows import set_rows, shorten
from evalsvc.report.wording import return_unit
from evalsvc.spec.results.measurements import Gap
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import Score

Measure = Callable[[Run], Score | Gap]
Estimate = tuple[float, float, float]
"""A mean and its interval's ends, which are NaN where there is none."""
MARKERS = "osD^vPX*"


def comparable_groups(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs share a chart only if they played the same task at the same precision.

    A run that a gate stopped early is in none: its scores chose its length, which biases its mean.
    """
    groups: list[list[Run]] = []
    for run in (run for run in runs if not run.stopped_early):
        for group in groups:
            unlike = group[0].protocol.differences(run.protocol) or group[0].changed_data(run)
            if not unlike and group[0].model.precision == run.model.precision:
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def series_charts(
    runs: Sequence[Run], by: Sequence[str] = (), *, narrow: bool = False
) -> list[Figure]:
    """Curves for comparable runs that state their training step, and a row for each other one."""
    stepped = [run for run in runs if run.checkpoint.train_steps is not None]
    if len(stepped) < 2:
        return [_chart(runs, by, narrow, by_step=False)] if len(runs) > 1 else []
    others = [run for run in runs if run.checkpoint.train_steps is None]
    rows = [_chart(others, by, narrow, by_step=False)] if others else []
    return [_chart(stepped, by, narrow, by_step=True), *rows]


def curves_chart(runs: Sequence[Run], by: Sequence[str]) -> Figure:
    return _chart(runs, by, narrow=True, by_step=True)


def group_name(run: Run, by: Sequence[str]) -> str:
    return ", ".join(
        run.label(key) or "unnamed" if key == "algorithm" else f"{key}={run.tags.get(key, '')}"
        for key in by or ["algorithm"]
    )


def _chart(runs: Sequence[Run], by: Sequence[str], narrow: bool, *, by_step: bool) -> Figure:
    """A `narrow` one, for a phone, has its panels one above the other."""
    units = {return_unit(run.training).lower() for run in runs if run.gap.mean is not None}
    panels: list[tuple[str, str, Measure]] = [("Score", "Raw reward", lambda run: run.score)]
    if units:
        unit = units.pop() if len(units) == 1 else "each agent's own units"
        label = f"Q \N{MINUS SIGN} realised return\n({unit})"
        panels.append(("Overestimation gap", label, lambda run: run.gap))
    height = (3.2 if narrow else 4.0) if by_step else min(1.5 + 0.3 * len(runs), 60)
    figure = theme.new_figure(*((SIZE[0], height * len(panels)) if narrow else (12, height)))
    row = figure.subplots(*(len(panels), 1)[:: 1 if narrow else -1], squeeze=False).ravel()
    for axes, (title, label, measure) in zip(row, panels, strict=True):
        axes.set_title(title)
        if axes is not row[0]:
            (axes.axhline if by_step else axes.axvline)(0, **DASHED)
        if by_step:
            _draw_curves(axes, runs, by, measure)
            axes.set(xlabel="Training step", ylabel=label)
        else:
            _draw_rows(axes, runs, by, measure, longest=26 if narrow else 44 * (axes is row[0]))
            axes.set_xlabel(label)
    if by_step:
        entries = row[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower left" if narrow else "outside right upper")
    return figure


def estimate(runs: Sequence[Run], measure: Measure) -> Estimate:
    """Over training runs where there are several; one checkpoint has only its episodes."""
    # Evaluating a checkpoint again adds no training run.
    latest = {run.checkpoint.checkpoint_id: measure(run) for run in runs}
    known = [figure for figure in latest.values() if figure.mean is not None]
    if len(known) == 1:
        mean, low, high = np.array([known[0].mean, known[0].ci_low, known[0].ci_high], float)
        return mean, low, high
    if not known:
        return np.nan, np.nan, np.nan
    limits = known_range(runs[0].protocol) if isinstance(known[0], Score) else UNBOUNDED
    found = mean_estimate([one.mean or 0.0 for one in known], range(len(known)), limits)
    mean, low, high = np.array([found.value, found.ci_low, found.ci_high], float)
    return mean, low, high


def _draw_curves(axes: Axes, runs: Sequence[Run], by: Sequence[str], measure: Measure) -> None:
    lines: dict[str, dict[Any, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        lines[group_name(run, by)][run.checkpoint.train_steps].append(run)
    for index, (name, points) in enumerate(sorted(lines.items())):
        colour, steps = theme.PALETTE[index % len(theme.PALETTE)], sorted(points)
        mean, low, high = np.transpose([estimate(points[step], measure) for step in steps])
        seeds = max(len({run.checkpoint.checkpoint_id for run in at}) for at in points.values())
        label = shorten(name, 40) + (f" ({seeds} training runs)" if seeds > 1 else "")
        marker = MARKERS[index % len(MARKERS)]
        sns.lineplot(
            x=steps, y=mean, color=colour, marker=marker, label=label, legend=False, ax=axes
        )
        axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
        axes.vlines(steps, low, high, color=colour, alpha=0.45, linewidth=1)
        own = [(step, measure(run).mean) for step in steps for run in points[step] if seeds > 1]
        axes.plot(*np.array(own, float).reshape(-1, 2).T, ".", color=colour, alpha=0.4, mew=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _keep_near(axes, [measure(run) for run in runs])


def _keep_near(axes: Axes, figures: Sequence[Score | Gap]) -> None:
    """Student's interval over two or three training runs can be wide enough to flatten a curve."""
    ends = [end for f in figures for end in (f.mean, f.ci_low, f.ci_high) if end is not None]
    ends += [0.0] * isinstance(figures[0], Gap)
    if room := float(np.ptp(ends)) / 2:
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, min(ends) - room), min(top, max(ends) + room))


def _draw_rows(
    axes: Axes, runs: Sequence[Run], by: Sequence[str], measure: Measure, *, longest: int
) -> None:
    """Names are cut to `longest` letters; at 0 there are none."""
    runs = sorted(runs, key=lambda run: group_name(run, by)) if by else runs
    mean, low, high = np.transpose([estimate([run], measure) for run in runs])
    axes.hlines(range(len(runs)), low, high, color=theme.BLUE)
    axes.plot(mean, range(len(runs)), "o", color=theme.BLUE)
    names = [f"{run.run_id[:6]} {PurePath(run.checkpoint.path).name}" for run in runs]
    if by:
        names = [f"{group_name(run, by)}: {name}" for run, name in zip(runs, names, strict=True)]
    set_rows(axes, len(runs), names if longest else (), longest=longest)
    for row in np.flatnonzero(np.isnan(mean)).tolist():
        axes.text(0.02, row, "not known", transform=axes.get_yaxis_transform(), va="center")
    axes.locator_params("x", nbins=6)
