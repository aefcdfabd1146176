"""Queries, reports, figures and comparisons: work that a request waits for, in a child process."""

import tempfile
import threading
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException

from evalsvc.service.settings import ServerSettings
from evalsvc.service.task_process import TaskProcess
from evalsvc.system.child_process import ChildDied
from evalsvc.system.errors import BadInput

AT_ONCE = 4
PATIENCE_SECONDS = 5
DRAWING_SECONDS = 600
STORE_WAIT_SECONDS = 20
REPORTS_KEPT = 8


class TookTooLong(BadInput):
    """A task was ended at its time limit."""


class RequestTasks:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._places = threading.BoundedSemaphore(AT_ONCE)
        self.report = lru_cache(REPORTS_KEPT)(self._report)

    def query(self, sql: str, task: str = "query", **page: Any) -> bytes:
        seconds = self._settings.sql_seconds
        try:
            limit = STORE_WAIT_SECONDS + seconds
            return self.fetch(task, "rows", limit, sql=sql, seconds=seconds, **page)
        except (ChildDied, TookTooLong):
            raise BadInput(
                f"The query went past the server's limit on memory or on time ({seconds:g} s). "
                "Narrow it, such as to one run_id."
            ) from None

    def _report(self, run_ids: tuple[str, ...], episodes: tuple[int, ...]) -> bytes:
        return self.fetch("report", "html", runs=run_ids, episodes=episodes)

    def fetch(
        self, task: str, kind: str, limit: float = DRAWING_SECONDS, **arguments: Any
    ) -> bytes:
        """What the task writes, within `limit` seconds, to an `output` file of that kind."""
        if not self._places.acquire(timeout=PATIENCE_SECONDS):
            raise HTTPException(
                429,
                f"The server is busy with {AT_ONCE} queries or reports. Try again in a moment.",
                {"retry-after": "5"},
            )
        try:
            with tempfile.TemporaryDirectory(prefix="evalsvc-") as folder:
                output = Path(folder, f"output.{kind}")
                arguments |= {"db": self._settings.machine_options()["db"], "output": output}
                process = TaskProcess(task, arguments, Path(folder))
                started = time.monotonic()
                deadline = threading.Timer(limit, process.kill)
                deadline.start()
                try:
                    process.answer()
                except ChildDied:
                    if time.monotonic() - started < limit:
                        raise
                    raise TookTooLong(
                        f"The {task} took over the server's limit of {limit:g} s. Ask for less."
                    ) from None
                finally:
                    deadline.cancel()
                return output.read_bytes()
        finally:
            self._places.release()
