"""The one look of every figure: seaborn's colour-blind-safe palette on a quiet grid."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

PALETTE = sns.color_palette("colorblind").as_hex()
BLUE, ORANGE, GREEN, RED = PALETTE[:4]
INK, MUTED, PALE = "#1c2430", "#5b6675", "#9fb4c7"
DPI = 150

_SETTINGS: dict[Any, Any] = {
    **sns.axes_style("whitegrid"),
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.edgecolor": "#c4cbd4",
    "axes.formatter.useoffset": False,
    "axes.labelcolor": MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "font.family": "DejaVu Sans",  # ships with matplotlib, so layouts hold on every machine
    "font.size": 9.5,
    "grid.color": "#e9ecf0",
    "legend.fontsize": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "evalsvc",
    "text.color": INK,
    "text.parse_math": False,  # a name with dollar signs stays text
    "xtick.color": MUTED,
    "xtick.labelsize": 8.5,
    "ytick.color": MUTED,
    "ytick.labelsize": 8.5,
}
COLUMN_INCHES = 3.25
FOR_A_COLUMN = {
    **dict.fromkeys(("font.size", "axes.titlesize"), 8),
    **dict.fromkeys(("legend.fontsize", "xtick.labelsize", "ytick.labelsize"), 7),
    "lines.markersize": 4,
    "savefig.dpi": 200,
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_drawing = threading.RLock()


@contextmanager
def themed(changes: dict[Any, Any] | None = None) -> Iterator[None]:
    """Draw and save inside this. matplotlib's settings are global, so threads take turns."""
    with _drawing, matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS | (changes or {}))
        yield


def new_figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), dpi=DPI, layout="constrained")


def encode(figure: Figure, kind: str = "png") -> bytes:
    """PNG, SVG or PDF bytes; the same figure always gives the same ones."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_UNDATED.get(kind))
    return file.getvalue()


def legend_above(axes: Any, *entries: Any) -> None:
    """In one row at the title's right, where it can hide no data."""
    axes.legend(
        *entries,
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        borderaxespad=0.1,
        columnspacing=1.2,
        handlelength=1.4,
        handletextpad=0.5,
    )
