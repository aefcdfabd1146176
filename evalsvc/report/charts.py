"""The charts of one run. Call each inside `theme.themed()`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, PercentFormatter
from numpy.typing import NDArray

from evalsvc.report import theme
from evalsvc.report.rows import draw_bars, print_column, set_rows, shown_actions
from evalsvc.report.theme import BLUE, MUTED, ORANGE, PALE
from evalsvc.report.wording import cut_short, number, prediction_name, return_unit
from evalsvc.spec.results.diagnostics import CALIBRATION_LEVELS
from evalsvc.spec.results.run import Run

Columns = Mapping[str, NDArray[Any]]
SIZE = (4.8, 3.5)
"""In inches: small, so that the text can be read on a phone."""
LEGEND: dict[str, Any] = {"loc": "outside lower center", "ncols": 3, "borderpad": 0}
DASHED: dict[str, Any] = {"color": MUTED, "linewidth": 1, "linestyle": (0, (4, 3))}
FEW_STATES = 500
MAX_BARS = 45


def score_chart(run: Run) -> Figure:
    figure = theme.new_figure(*SIZE)
    axes, score = figure.subplots(), run.score
    scores = np.array([episode.score for episode in run.episodes])
    spread = np.ptp(scores)
    # A few episodes give an interval far wider than their scores, and the bars must still show.
    shown = np.ptp([end for end in (*scores, score.ci_low, score.ci_high) if end is not None])
    if ((scores == scores.round()).all() and shown <= MAX_BARS) or not spread:
        edges = np.arange(-0.5, spread + 1) + score.min
    else:
        bars = min(max(len(scores) // 2, 10), math.ceil(MAX_BARS * spread / shown))
        edges = np.linspace(score.min, score.max, bars + 1)
    sns.histplot(x=scores, bins=edges, color=PALE, alpha=1, edgecolor="white", ax=axes, zorder=2)
    axes.axvline(score.mean, color=BLUE, linewidth=2, label=f"Mean {number(score.mean)}", zorder=3)
    if score.ci_low is not None and score.ci_high is not None:
        band: dict[str, Any] = {"color": BLUE, "alpha": 0.14, "linewidth": 0, "zorder": 3}
        axes.axvspan(score.ci_low, score.ci_high, label="95% interval", **band)
    if not spread:
        axes.set_xlim(score.mean - 5 - shown, score.mean + 5 + shown)
    extent = cut_short(score.cut_short) or " over the whole game"
    axes.set(title="Scores", xlabel=f"Score (raw reward{extent})", ylabel="Episodes")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(**LEGEND)
    return figure


def return_chart(run: Run, sample: Columns) -> Figure:
    """`sample` has `q` and `mc_return`, for states that count towards the gap."""
    figure = theme.new_figure(*SIZE)
    axes, q, realised = figure.subplots(), sample["q"], sample["mc_return"]
    low, high = min(q.min(), realised.min()), max(q.max(), realised.max())
    margin = (high - low) * 0.04 or 1.0
    limits = low - margin, high + margin
    if len(q) <= FEW_STATES:
        sns.scatterplot(x=realised, y=q, color=BLUE, alpha=0.6, s=16, linewidth=0, ax=axes)
    else:
        shades = sns.blend_palette(["#c5dcec", BLUE, "#06283d"], as_cmap=True)
        cells = axes.hexbin(
            realised, q, gridsize=(56, 24), extent=limits * 2, cmap=shades, norm=LogNorm(), lw=0.1
        )
        bar = figure.colorbar(cells, label="States sampled", format="{x:,.0f}", aspect=30)
        bar.locator, bar.minorlocator = LogLocator(), NullLocator()
    halo = [withStroke(linewidth=2.5, foreground="white")]
    axes.axline((low, low), slope=1, label="Exact", path_effects=halo, **DASHED)
    mean = np.array([run.gap.mean_return, run.gap.mean_q])
    axes.plot(*mean, "o", color=ORANGE, mec="white", ms=9, label="Mean")
    unit = return_unit(run.training).lower()
    name = prediction_name(run)
    axes.set(title=f"{name} against realised return", xlim=limits, ylim=limits)
    axes.set_xlabel(f"Realised return ({unit})")
    axes.set_ylabel("Q of the executed action" if name == "Q" else "V, as predicted")
    figure.legend(**LEGEND)
    return figure


def gap_chart(run: Run, stretches: Columns) -> Figure:
    """`stretches` has each one's `step`, and `mean`, `low` and `high` over its `episodes`."""
    figure = theme.new_figure(*SIZE)
    axes, step, mean = figure.subplots(), stretches["step"], stretches["mean"]
    dot = "o" if len(step) < 15 else None
    # The longest episodes are seldom typical, and must not pass for the mean of all.
    few = stretches["episodes"] < len(run.episodes) / 4
    axes.plot(step, np.where(few, np.nan, mean), color=BLUE, marker=dot, label="Mean")
    if few.any():
        axes.plot(step, mean, ":", color=BLUE, lw=1, label="Few episodes")
    if (stretches["high"] > stretches["low"]).any():
        band: dict[str, Any] = {"color": BLUE, "alpha": 0.16, "linewidth": 0}
        label = "Middle 80%"
        axes.fill_between(step, stretches["low"], stretches["high"], label=label, **band)
    axes.axhline(0, **DASHED)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5], min_n_ticks=1))
    unit = return_unit(run.training).lower()
    axes.set(title="Gap over the episode", xlabel="Step")
    axes.set_ylabel(f"{prediction_name(run)} \N{MINUS SIGN} realised return\n({unit})")
    figure.legend(**LEGEND)
    return figure


def action_chart(run: Run, counts: NDArray[Any]) -> Figure:
    """`counts` is how often each action was executed."""
    figure = theme.new_figure(*SIZE)
    axes, actions = figure.subplots(), shown_actions(counts)
    shares = (counts[actions] / counts.sum()).tolist()
    draw_bars(axes, shares, BLUE)
    set_rows(axes, len(actions), [run.action_names[action] for action in actions])
    print_column(axes, [f"{share:.1%}" for share in shares])
    some = f", top {len(actions)} of {len(counts)}" if len(actions) < len(counts) else ""
    axes.set(title=f"Action use{some}", xlabel="Share of all steps", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


def calibration_chart(curve: tuple[float, ...]) -> Figure:
    figure = theme.new_figure(*SIZE)
    axes = figure.subplots()
    axes.plot(CALIBRATION_LEVELS, curve, color=BLUE, marker="o", label="Observed")
    axes.axline((0, 0), slope=1, label="Calibrated", **DASHED)
    axes.set(title="Calibration", xlim=(0, 1), ylim=(-0.03, 1.03))
    axes.set(xlabel="Predicted quantile", ylabel="Realised returns below it")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(**LEGEND)
    return figure
