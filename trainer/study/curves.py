"""One env's figure: each measure against training step, with a line for each variant."""

import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from evalsvc_trainer.study.results import HEADINGS, BySeed, Row, estimates
from matplotlib import rc_context
from matplotlib.ticker import EngFormatter
from PIL import Image

from evalsvc.report import theme

MARKERS = "osD^vPX*"


def curves_png(rows: Sequence[Row]) -> bytes:
    seeds: dict[str, dict[int, BySeed]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        seeds[row.variant][row.step][row.seed] = row.measures
    lines = {
        variant: {step: estimates(by_seed) for step, by_seed in steps.items()}
        for variant, steps in seeds.items()
    }
    points = [point for line in lines.values() for point in line.values()]
    names = [name for name in HEADINGS if any(name in point for point in points)]
    with theme.themed(), rc_context({"savefig.dpi": 90}):  # small, since it is committed
        figure = theme.new_figure(11, 2.9 * -(-len(names) // 2))
        figure.suptitle(f"{rows[0].env}: means over training seeds, with 95% intervals")
        for place, name in enumerate(names, start=1):
            axes = figure.add_subplot(-(-len(names) // 2), 2, place)
            axes.set(title=HEADINGS[name], xlabel="Training step")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            for index, (variant, line) in enumerate(lines.items()):
                known = [point.get(name) for point in line.values()]
                mean, low, high = np.array(
                    [(one.value, one.ci_low, one.ci_high) if one else [None] * 3 for one in known],
                    float,
                ).T
                colour = theme.PALETTE[index % len(theme.PALETTE)]
                marker = MARKERS[index % len(MARKERS)]
                axes.plot([*line], mean, color=colour, marker=marker, markersize=4, label=variant)
                axes.fill_between([*line], low, high, color=colour, alpha=0.1, linewidth=0)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
        return with_palette(theme.encode(figure))


def with_palette(png: bytes) -> bytes:
    """256 colours take a third of the room."""
    image, small = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        small, "PNG", optimize=True
    )
    return small.getvalue()
