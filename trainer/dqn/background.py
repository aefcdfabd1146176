"""A thread that works beside the learner. Who runs a job, and when, never changes its result."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch


class BackgroundThread:
    """Runs jobs in the order given."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, initializer=self._enter)
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit[Result](
        self, job: Callable[[], Result], *, urgent: bool = False
    ) -> "Future[Result]":
        """An urgent job goes ahead of all that wait."""
        future: Future[Result] = Future()
        (self._jobs.appendleft if urgent else self._jobs.append)((future, job))
        self._pool.submit(self._run_next)
        return future

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _enter(self) -> None:
        torch.set_num_threads(1)  # both settings belong to the calling thread
        torch.set_flush_denormal(True)

    def _run_next(self) -> None:
        future, job = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
