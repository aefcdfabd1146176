"""Panels with one row an action or a feature, and each row's number printed at its end."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from evalsvc.report.theme import INK, MUTED

MAX_ACTIONS = 18


def shown_actions(preference: ArrayLike) -> list[int]:
    """In their own order; of very many, only the most preferred."""
    return sorted(np.argsort(-np.asarray(preference), kind="stable")[:MAX_ACTIONS].tolist())


def decimals(values: ArrayLike) -> int:
    """Enough to tell close values apart."""
    spread = float(np.ptp(np.asarray(values))) or float(np.abs(values).max()) or 1.0
    return min(max(2 - math.floor(math.log10(spread)), 2), 7)


def set_rows(
    axes: Axes, count: int, names: Sequence[str] = (), marked: int | None = None, longest: int = 24
) -> None:
    """Rows from the top, with a band behind the marked one."""
    axes.set_ylim(count - 0.5, -0.5)
    axes.set_yticks(range(len(names)), [shorten(name, longest) for name in names], color=INK)
    axes.grid(False, axis="y")
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    if marked is not None:
        axes.axhspan(marked - 0.5, marked + 0.5, color="#fdf1da", linewidth=0, zorder=0)
        if names:
            axes.get_yticklabels()[marked].set_fontweight("bold")


def print_column(axes: Axes, texts: Sequence[str], marked: int | None = None) -> None:
    """Outside the axes, so that no number can cover a bar."""
    width = max(map(len, texts))
    for row, text in enumerate(texts):
        axes.annotate(
            text.rjust(width),
            (1, row),
            xycoords=axes.get_yaxis_transform(),
            xytext=(4, 0),
            textcoords="offset points",
            va="center_baseline",
            family="DejaVu Sans Mono",
            size=8.5,
            weight="bold" if row == marked else "normal",
        )


def draw_bars(
    axes: Axes, values: Sequence[float], colours: str | Sequence[str], start: float = 0.0
) -> None:
    axes.use_sticky_edges = False
    axes.barh(range(len(values)), np.subtract(values, start), 0.62, start, color=colours, lw=0)
    axes.axvline(start, color=MUTED, linewidth=0.9)


def shorten(text: str, length: int) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= length else f"{text[: length - 1]}\N{HORIZONTAL ELLIPSIS}"
