"""The figure's first panel: the frame, the observation, and saliency over them."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from evalsvc.report.features import feature_names
from evalsvc.report.rows import draw_bars, print_column, set_rows
from evalsvc.report.theme import BLUE, ORANGE, PALE
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.belief import Saliency, Scene

VALUE_LABEL, ADVANTAGE_LABEL = "Change in V", "Change in greedy A"
POLICY_MAP = ("Policy saliency", "Change in top chance")
LUMA = np.array([0.299, 0.587, 0.114])
_HEAT = LinearSegmentedColormap.from_list(
    "saliency", [to_rgba("#d55e00", 0), to_rgba("#e8710a", 0.6), to_rgba("#ffd23f", 0.85)]
)


def scene_width(scene: Scene, saliency: Saliency | None, *, tall: bool) -> float:
    """In inches. A `tall` figure has room for one saliency map above the other."""
    if scene.observation.ndim != 3:
        return 6.8 if saliency else 3.6
    if saliency:
        return 3.0 if tall else 6.4
    return 5.4 if tall else 3.9


def draw_scene(
    panel: SubFigure, scene: Scene, saliency: Saliency | None, protocol: Protocol, *, tall: bool
) -> None:
    """An image observation is [channels, height, width]."""
    if scene.observation.ndim != 3:
        _draw_vector(panel, scene, saliency, protocol.env_id)
    elif saliency:
        _draw_overlays(panel.subplots(*((2, 1) if tall else (1, 2))), scene, saliency, protocol)
    elif scene.frame is None:
        _draw_image(panel.subplots(), scene.observation.mean(axis=0), "Observation")
    else:
        _draw_image(panel.subplots(), scene.frame, "Frame")


def _draw_image(axes: Axes, image: NDArray[Any], title: str, **limits: Any) -> None:
    # Atari's pixels are enlarged and must stay sharp; larger frames are shrunk and need smoothing.
    smoothing = "nearest" if image.shape[1] < 300 else "auto"
    axes.imshow(image, cmap="gray", interpolation=smoothing, **limits)
    axes.set(title=title, xticks=[], yticks=[], anchor="N")
    axes.spines[:].set_visible(True)


def _draw_overlays(
    pair: Iterable[Axes], scene: Scene, saliency: Saliency, protocol: Protocol
) -> None:
    # Only an Atari frame is known to line up with the observation that was made from it.
    frame = scene.frame if protocol.atari else None
    grey = scene.observation.mean(axis=0) if frame is None else frame @ LUMA
    height, width = grey.shape
    crop = protocol.pixels.crop if protocol.pixels else None
    top, bottom, left, right = np.subtract(crop or (0, height, 0, width), 0.5)
    maps = (
        ("Value saliency", VALUE_LABEL, saliency.value),
        (
            *(POLICY_MAP if saliency.of_policy else ("Advantage saliency", ADVANTAGE_LABEL)),
            saliency.advantage,
        ),
    )
    for axes, (title, label, heat) in zip(pair, maps, strict=True):
        _draw_image(axes, grey, title, vmax=grey.max() * 1.25 or 1)
        overlay = axes.imshow(
            heat,
            cmap=_HEAT,
            vmin=0,
            vmax=heat.max() or 1,
            extent=(left, right, bottom, top),
            interpolation="bicubic",
        )
        axes.set(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
        scale = axes.inset_axes((0.04, -0.06, 0.92, 0.03), facecolor="#444444")
        axes.figure.colorbar(overlay, cax=scale, orientation="horizontal", ticks=MaxNLocator(3))
        scale.set_xlabel(f"{label} when blurred")


def _draw_vector(panel: SubFigure, scene: Scene, saliency: Saliency | None, env_id: str) -> None:
    seen, names = scene.observation.ravel(), feature_names(env_id, scene.observation.size)
    if named := scene.features:
        seen, names = np.array([seen[one].mean() for one in named.values()]), tuple(named)
    columns = [("Observation", "Value, in the task's units", seen, PALE)]
    if saliency:
        columns += [
            ("Value saliency", VALUE_LABEL, saliency.value, BLUE),
            (
                *(POLICY_MAP if saliency.of_policy else ("A saliency", ADVANTAGE_LABEL)),
                saliency.advantage,
                ORANGE,
            ),
        ]
    if scene.frame is not None:
        above, panel = panel.subfigures(2, 1, squeeze=False)[:, 0]
        _draw_image(above.subplots(), scene.frame, "Frame")
    for axes, (title, label, values, colour) in zip(
        panel.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        first = title == "Observation"
        draw_bars(axes, values.tolist(), colour)
        set_rows(axes, len(values), names if first else ())
        axes.set(title=title, xlabel="Task's units" if first and saliency else label)
        if names:
            print_column(
                axes, [f"{v:.3f}" if isinstance(v, float) else str(v) for v in values.tolist()]
            )
        elif first:
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.yaxis.set_major_formatter("{x:.0f}")
            axes.set_ylabel("Feature")
