"""What the report's episode explorer holds of one episode. templates/explorer.js reads it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.notable import notable_steps
from evalsvc.report.frame_pack import FramePack, deflated
from evalsvc.report.wording import unknown_returns
from evalsvc.spec.episode import Floats
from evalsvc.spec.network import Head
from evalsvc.spec.results.belief import MOMENTS, Image, Timeline

MAX_JUMPS_OF_A_KIND = 10
NUMBERS_SHARE = 0.4
QUANTILE_BARS = 40
Draw = Callable[[], Image | None]


def jumps(timeline: Timeline) -> list[dict[str, Any]]:
    notable = notable_steps(timeline)
    excess = timeline.predicted_return - timeline.mc_return
    notable["overestimate"] = [step for step in notable["overestimate"] if excess[step] > 0]
    return [
        {"kind": moment, "label": MOMENTS[moment][0].upper() + MOMENTS[moment][1:], "step": step}
        for moment, steps in notable.items()
        for step in steps[:MAX_JUMPS_OF_A_KIND]
    ]


def explore(
    timeline: Timeline, head: Head, max_bytes: int, max_frames: int, frames: Iterable[Draw]
) -> dict[str, Any]:
    """`frames` gives, for each step, a way to draw it; it may be empty.

    A long episode keeps only some steps, so a frame is never shown beside another step's numbers.
    """
    bars = 0 if timeline.distribution is None else len(head.support) or QUANTILE_BARS
    row_bytes = (8 + bars) * timeline.preferences.shape[1] + 40
    max_rows = max(int(max_bytes * NUMBERS_SHARE / row_bytes), 1)
    marks = jumps(timeline)
    pinned = {mark["step"] for mark in marks}
    frame_bytes = max_bytes - min(timeline.steps, max_rows) * row_bytes
    pack = FramePack(timeline.steps, pinned, frame_bytes, min(max_frames, max_rows))
    for step, draw in enumerate(frames):
        if pack.wants(step) and (frame := draw()) is not None:
            pack.add(step, frame)
    stride = -(-timeline.steps // max_rows)
    steps = pack.kept or sorted({*range(0, timeline.steps, stride), timeline.steps - 1, *pinned})
    columns = _columns(timeline, steps)
    returns = None
    if timeline.distribution is not None:
        returns, columns["bars"] = _histograms(timeline.distribution[steps], head)
    return {
        "episode": timeline.episode,
        "jumps": marks,
        "unknownReturns": unknown_returns(timeline.mc_return.tolist()),
        "livesLost": np.flatnonzero(timeline.life_lost).tolist(),
        "frames": pack.packed() if pack.kept else None,
        "returnRange": returns,
        "columns": {
            name: {"type": column.dtype.name, "data": deflated(column.tobytes())}
            for name, column in columns.items()
        },
    }


def _columns(timeline: Timeline, steps: Sequence[int]) -> dict[str, NDArray[Any]]:
    columns: dict[str, NDArray[Any] | None] = {
        "step": np.arange(timeline.steps, dtype=np.int32),
        "action": timeline.action,
        "reward": timeline.reward,
        "score": timeline.reward.cumsum() - timeline.reward,
        "value": timeline.value,
        "realised": timeline.mc_return,
        "q": timeline.q,
        "policy": timeline.policy,
        "allowed": timeline.mask,
        "rawAdvantage": timeline.raw_advantage,
    }
    return {name: column[steps] for name, column in columns.items() if column is not None}


def _histograms(distribution: Floats, head: Head) -> tuple[list[float], NDArray[np.uint8]]:
    """The returns at the first and last bar, and [T, A, bars] with a state's tallest at 255."""
    if head.support:
        low, high, masses = head.support[0], head.support[-1], distribution
    else:
        low, high = float(distribution.min()), float(distribution.max())
        bar = np.rint((distribution - low) / (high - low or 1) * (QUANTILE_BARS - 1))
        masses = np.stack([(bar == one).sum(axis=2) for one in range(QUANTILE_BARS)], axis=2)
    tallest = masses.max(axis=(1, 2), keepdims=True)
    return [low, high], np.rint(255 * masses / tallest).astype(np.uint8)
