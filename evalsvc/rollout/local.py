"""Plays episodes on this machine, with a process for each core."""

import math
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsvc.rollout.assignment import STARTED
from evalsvc.rollout.pool import OnProgress, Pool, Progress, Rollout
from evalsvc.rollout.scheduler import Scheduler
from evalsvc.runtime.engine import CUDA_PROVIDER, ChosenEngine, choose_engine
from evalsvc.runtime.gpu import first_gpu
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Precision

if TYPE_CHECKING:
    from evalsvc.rollout.worker import Worker

CORES_THAT_FILL_THE_SERVER = 8


class LocalPool(Pool):
    """Models on `served_provider` run in one shared process; by default CUDA, given a GPU."""

    def __init__(
        self,
        workers: int,
        progress: Callable[[Progress], None] | None = None,
        served_provider: str | None = None,
    ) -> None:
        super().__init__(progress)
        self.workers = workers
        served_provider = served_provider or (CUDA_PROVIDER if first_gpu() else None)
        self._scheduler = Scheduler(workers, served_provider)

    def play(
        self,
        rollout: Rollout,
        seeds: Sequence[int],
        folder: Path,
        on_progress: OnProgress,
        on_started: Callable[[], None] = lambda: None,
    ) -> float:
        """`on_started` is called whenever no seed is left waiting for a worker."""
        work = self._scheduler.play(rollout, seeds, folder, self._workers_for(rollout))
        unfinished = len(seeds)
        try:
            while unfinished:
                if (event := work.next_event()) is STARTED:
                    on_started()
                else:
                    unfinished -= len(event[0])
                    on_progress(*event)
        finally:
            if unfinished:
                self._scheduler.cancel(work)
        return work.worker_seconds

    def call(self, method: str, rollout: Rollout, *arguments: object) -> Any:
        return self.each(
            [methodcaller(method, rollout, *arguments)],
            rollout.step_timeout,
            interrupts=not rollout.policy.one_at_a_time,  # a function is timed in a game
        )[0]

    def run(self, job: Callable[[], Any], step_timeout: float) -> Any:
        return self.each([lambda _: job()], step_timeout)[0]

    def each[Result](
        self,
        calls: Sequence[Callable[["Worker"], Result]],
        step_timeout: float,
        interrupts: bool = False,
    ) -> list[Result]:
        """Make pure calls on whichever workers are free; the results are in the calls' order."""
        submitted = [self._scheduler.call(call, step_timeout, interrupts) for call in calls]
        try:
            return [work.next_event() for work in submitted]
        except BaseException:
            for work in reversed(submitted):
                self._scheduler.cancel(work)
            raise

    def close(self) -> None:
        self._scheduler.close()

    def _choose_engine(
        self, device: Device, multiply_adds: int, precision: Precision
    ) -> ChosenEngine:
        return choose_engine(device, multiply_adds, precision)

    def _open_on_gpu(self, rollout: Rollout, episodes: int) -> None:
        workers = self._workers_for(rollout)
        games = min(rollout.batch_size, math.ceil(episodes / workers))
        self.each([methodcaller("open_on_gpu", rollout, games)] * workers, rollout.step_timeout)

    def _workers_for(self, rollout: Rollout) -> int:
        """Every worker waits for the GPU server, so a busy one gets a core of its own."""
        every_core = self.workers == usable_cores() >= CORES_THAT_FILL_THE_SERVER
        return self.workers - (every_core and rollout.provider == CUDA_PROVIDER)
