"""What the report's episode explorer holds of one episode. templates/explorer.js reads it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.notable import notable_steps
from evalsvc.report.frame_pack import FramePack, deflated
from evalsvc.report.wording import unknown_returns
from evalsvc.spec.results.belief import MOMENTS, Image, Timeline

MAX_JUMPS_OF_A_KIND = 10
NUMBERS_SHARE = 0.4
Draw = Callable[[], Image | None]


def jumps(timeline: Timeline) -> list[dict[str, Any]]:
    return [
        {"label": MOMENTS[moment][0].upper() + MOMENTS[moment][1:], "step": step}
        for moment, steps in notable_steps(timeline).items()
        for step in steps[:MAX_JUMPS_OF_A_KIND]
    ]


def explore(
    timeline: Timeline, frames: Iterable[Draw], max_bytes: int, max_frames: int
) -> dict[str, Any]:
    """`frames` gives, for each step, a way to draw it; it may be empty.

    A long episode keeps only some steps, so a frame is never shown beside another step's numbers.
    """
    row_bytes = 8 * timeline.preferences.shape[1] + 40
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
    return {
        "episode": timeline.episode,
        "jumps": marks,
        "unknownReturns": unknown_returns(timeline.mc_return.tolist()),
        "livesLost": np.flatnonzero(timeline.life_lost).tolist(),
        "frames": pack.packed() if pack.kept else None,
        "columns": _columns(timeline, steps),
    }


def _columns(timeline: Timeline, steps: Sequence[int]) -> dict[str, Any]:
    columns: dict[str, NDArray[Any] | None] = {
        "step": np.arange(timeline.steps, dtype=np.int32),
        "action": timeline.action,
        "reward": timeline.reward,
        "score": timeline.reward.cumsum() - timeline.reward,
        "value": timeline.value,
        "realised": timeline.mc_return,
        "q": timeline.q,
        "policy": timeline.policy,
        "rawAdvantage": timeline.raw_advantage,
    }
    return {
        name: {"type": column.dtype.name, "data": deflated(column[steps].tobytes())}
        for name, column in columns.items()
        if column is not None
    }
