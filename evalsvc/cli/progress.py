"""The progress bar, drawn on standard error where that is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalsvc.rollout.pool import Progress

FOLLOW_SECONDS = 5


@contextmanager
def progress_bar() -> Iterator[Callable[["Progress"], None] | None]:
    """Gives the `progress` argument of the API. The bar is gone whenever nothing is in play."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TextColumn("episodes, {task.fields[rate]:,.0f} steps/s, left"),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task, started, shown, earlier_steps = bar.add_task("", rate=0), 0.0, None, 0

    def show(progress: "Progress") -> None:
        """Where several checkpoints play at once, it follows one for a while."""
        nonlocal started, shown, earlier_steps
        if shown not in (None, progress.name) and time.monotonic() - started < FOLLOW_SECONDS:
            return
        if shown != progress.name or progress.steps == 0:
            started, shown, earlier_steps = time.monotonic(), progress.name, progress.steps
            name = Path(progress.name).name
            bar.reset(task, description=name, completed=progress.episodes_done, rate=0)
            bar.start()
        steps = progress.steps - earlier_steps
        rate = steps and steps / (time.monotonic() - started)
        bar.update(task, completed=progress.episodes_done, total=progress.episodes, rate=rate)
        if progress.episodes_done == progress.episodes:
            shown = None
            bar.stop()

    try:
        yield show
    finally:
        bar.stop()
