"""Training's progress on standard error: a bar on a terminal, and now and then a line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evalsvc_trainer.history import History
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LOG_LINES = 30


@contextmanager
def training_progress() -> Iterator[Callable[[History, int], None]]:
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
    logged_at = time.monotonic()

    def show(history: History, total: int) -> None:
        nonlocal logged_at
        if not progress.tasks:
            progress.add_task("", total=total, completed=history.step)
        task, recent = progress.tasks[0], history.recent_return
        text = f"{task.speed or 0:,.0f} steps/s" + (
            "" if recent is None else f", return {recent:.4g}"
        )
        progress.update(task.id, completed=history.step, description=text)
        if progress.disable and time.monotonic() - logged_at > SECONDS_BETWEEN_LOG_LINES:
            logged_at = time.monotonic()
            console.out(f"Step {history.step:,} of {total:,}: {text}, {task.time_remaining} s left")

    with progress:
        yield show
