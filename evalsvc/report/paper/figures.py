"""A suite's figures, each one column wide. Draw them inside `theme.themed()`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from evalsvc.report import theme
from evalsvc.report.charts import DASHED
from evalsvc.report.paper.tables import STATISTICS
from evalsvc.report.rows import set_rows, shorten
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.suite import Curve, Suite

LINES = ("-", "--", "-.", ":")
"""So that curves differ in print with no colour."""


def suite_figures(suite: Suite) -> dict[str, Callable[[], Figure]]:
    """Those that this suite has the data for."""
    cut_short = any(group.iqm.cut_short for group in suite.groups)
    score = f"{suite.units} score" + ", cut short" * cut_short
    figures = {
        "aggregates": partial(_aggregates, suite, score),
        "profiles": partial(
            _curves, suite, suite.profiles, score.capitalize(), "Share of runs over that score"
        ),
    }
    if suite.improvements:
        figures["improvements"] = partial(_improvements, suite)
    if suite.curves:
        figures["curves"] = partial(
            _curves, suite, suite.curves, "Training step", f"IQM of {score}"
        )
    return dict(figures)


def _aggregates(suite: Suite, score: str) -> Figure:
    names, statistics = [group.name for group in suite.groups], [*suite.groups[0].statistics()]
    figure = theme.new_figure(
        theme.COLUMN_INCHES, 0.3 + len(statistics) * (0.45 + 0.16 * len(names))
    )
    for axes, name in zip(figure.subplots(len(statistics)), statistics, strict=True):
        _draw_intervals(axes, names, [group.statistics()[name] for group in suite.groups])
        axes.set_title(STATISTICS[name])
    axes.set_xlabel(score.capitalize())
    return figure


def _improvements(suite: Suite) -> Figure:
    pairs = suite.improvements
    figure = theme.new_figure(theme.COLUMN_INCHES, 0.6 + 0.3 * len(pairs))
    axes = figure.subplots()
    _draw_intervals(axes, (), [pair.probability for pair in pairs])
    names = [f"{shorten(pair.group, 20)}\nover {shorten(pair.over, 20)}" for pair in pairs]
    axes.set_yticks(range(len(pairs)), names, color=theme.INK)
    axes.axvline(0.5, **DASHED)
    axes.set(xlim=(-0.03, 1.03), xlabel="Probability of improvement")
    return figure


def _curves(suite: Suite, curves: Sequence[Curve], xlabel: str, ylabel: str) -> Figure:
    figure = theme.new_figure(theme.COLUMN_INCHES, 2.1 + 0.08 * len(curves))
    axes, names, lines = figure.subplots(), [group.name for group in suite.groups], []
    for curve in curves:
        index, (value, low, high) = names.index(curve.group), _ends(curve.y)
        colour = theme.PALETTE[index % len(theme.PALETTE)]
        lines += axes.plot(curve.x, value, LINES[index % len(LINES)], color=colour)
        axes.fill_between(curve.x, low, high, color=colour, alpha=0.18, linewidth=0)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if curves is suite.curves:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    labels = [shorten(curve.group, 22) for curve in curves]
    figure.legend(lines, labels, loc="outside upper center", ncols=2)
    return figure


def _draw_intervals(axes: Axes, names: Sequence[str], estimates: Sequence[Estimate]) -> None:
    rows, (value, low, high) = range(len(estimates)), _ends(estimates)
    colours = [theme.PALETTE[row % len(theme.PALETTE)] for row in rows]
    axes.hlines(rows, low, high, colors=colours, linewidth=6, alpha=0.75)
    axes.plot(value, rows, "|", color=theme.INK, markersize=8)
    set_rows(axes, len(estimates), names)
    axes.locator_params("x", nbins=5)


def _ends(estimates: Sequence[Estimate]) -> Doubles:
    return np.array([(one.value, one.ci_low, one.ci_high) for one in estimates], float).T
