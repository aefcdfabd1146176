"""A second lane of work beside the learner. Who runs a job, and when, never changes its result."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class BackgroundThread:
    """Runs jobs in the order given: on a thread (and CUDA stream) of its own, or else at once."""

    def __init__(self, device: torch.device, *, threaded: bool) -> None:
        self._stream = torch.Stream(device) if threaded and device.type == "cuda" else None
        self._pool = ThreadPoolExecutor(1, initializer=self._enter) if threaded else None
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()

    def submit(self, job: Callable[[], Result], *, urgent: bool = False) -> "Future[Result]":
        """An urgent job goes ahead of all that wait."""
        future: Future[Result] = Future()
        if self._pool is None:
            future.set_result(job())
        else:
            (self._jobs.appendleft if urgent else self._jobs.append)((future, job))
            self._pool.submit(self._run_next)
        return future

    def wait_for_main(self) -> None:
        """Later jobs see all that the caller has asked of the GPU so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream())

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _enter(self) -> None:
        torch.set_num_threads(1)  # both settings belong to the calling thread
        torch.set_flush_denormal(True)
        if self._stream is not None:
            torch.accelerator.set_stream(self._stream)

    def _run_next(self) -> None:
        future, job = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                result = job()
                if self._stream is not None:
                    self._stream.synchronize()
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)
