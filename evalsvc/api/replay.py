"""A video of one stored episode."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from evalsvc.playback.rerun import draw
from evalsvc.playback.run import Playback, output_kind
from evalsvc.report.video import Stage, write_gif, write_mp4
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB, atomic_path
from evalsvc.system.user_code import Code

MAX_FPS = 50
"""Browsers slow a GIF down when it asks for more."""
ATARI_FPS, OTHER_FPS = 60, 30
DEFAULT_GIF_FRAMES = 900
PALETTE_SAMPLES = 24


class Video(NamedTuple):
    steps: range
    """The steps that have a frame."""
    fps: float


def replay(
    run: str,
    output: Path | str,
    *,
    db: Path | str = DEFAULT_DB,
    episode: int = 0,
    start: int = 0,
    stop: int | None = None,
    every: int | None = None,
    fps: float | None = None,
    env_factory: Code | None = None,
) -> Video:
    """Write steps `start` to before `stop` as .mp4 or .gif. By default a long GIF skips steps."""
    output = Path(output)
    kind = output_kind(output, "mp4", "gif")
    if fps is not None and not 1 <= fps <= MAX_FPS:
        raise BadInput(f"--fps is {fps:g}. Give from 1 to {MAX_FPS}.")
    if every is not None and every < 1:
        raise BadInput(f"--every is {every}. Give 1 or more.")
    store = Store(Path(db))
    stored = Playback(store, store.run(run), env_factory)
    timeline, atari = stored.timeline(episode), stored.run.protocol.atari
    stop = timeline.steps if stop is None else min(stop, timeline.steps)
    if not 0 <= start < stop:
        raise BadInput(
            f"--start and --stop leave no step. Episode {episode} has steps 0 to "
            f"{timeline.steps - 1}; give a --start among them and a later --stop."
        )
    every = every or (math.ceil((stop - start) / DEFAULT_GIF_FRAMES) if kind == "gif" else 1)
    steps = range(start, stop, every)
    fps = fps or min(ATARI_FPS / atari.frame_skip if atari else OTHER_FPS, MAX_FPS)
    rerun, stage = stored.rerun(timeline), Stage(stored.run, timeline)

    def pictures(wanted: range) -> Iterator[Image]:
        for step, game in rerun.steps():
            if step in wanted:
                yield stage.compose(step, draw(game))

    with writing_to(output), atomic_path(output, durable=False) as partial:
        if kind == "mp4":
            write_mp4(partial, pictures(steps), fps)
        else:
            samples = pictures(steps[:: math.ceil(len(steps) / PALETTE_SAMPLES)])
            write_gif(partial, pictures(steps), fps, samples)
    return Video(steps, fps)
