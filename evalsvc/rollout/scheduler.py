"""One machine's scheduler: a thread that keeps every worker's batch full, from one queue.

All work is pure. So after any failure the workers are started afresh, and what was not to blame
is simply done again.
"""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evalsvc.envs.watched import WATCH_SECONDS, crash_fault, refuse_hang
from evalsvc.rollout.assignment import Assignment, Work, assign
from evalsvc.rollout.pool import READY, Rollout
from evalsvc.system.child_process import (
    IDLE,
    STEP,
    ChildDied,
    Children,
    Target,
    pickled,
)
from evalsvc.system.errors import EvalsvcError, MachineError, explained

ATTEMPTS = 3
IDLE_SECONDS = 120
"""With no work for this long, the workers stop and give back their memory, the GPU's too."""
WORKER_ENV = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts them
    # glibc then gives back each old model's weights, but keeps a batch's buffers.
    "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
}
STOPPED = "The workers were stopped."
log = logging.getLogger("evalsvc")


class Scheduler:
    """Any thread may submit work. The workers start at once, to load while a checkpoint is read."""

    def __init__(self, workers: int, served_provider: str | None) -> None:
        self._size, self._served_provider = workers, served_provider
        self._queue: list[Work] = []
        self._processes: Children | None = None
        self._workers: list[Assignment] = []
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._woken, self._wake = Pipe(duplex=False)
        self._lock = threading.Lock()
        self._start()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def play(self, rollout: Rollout, seeds: Sequence[int], folder: Path, workers: int) -> Work:
        work = Work(
            message=pickled((rollout, folder)),
            step_timeout=rollout.step_timeout,
            folder=folder,
            seeds=deque(seeds),
            batch_size=rollout.batch_size,
            workers=workers,
        )
        return self._submit(work)

    def call(self, function: Callable[[Any], Any], step_timeout: float, interrupts: bool) -> Work:
        """`function` is given a `Worker`."""
        return self._submit(
            Work(message=pickled(function), step_timeout=step_timeout, interrupts=interrupts)
        )

    def cancel(self, work: Work) -> None:
        self._order(lambda: self._fail([work], MachineError("It was cancelled.")))

    def close(self) -> None:
        with self._lock:
            if self._thread.is_alive():
                self._order(None)
                self._thread.join()

    def _submit(self, work: Work) -> Work:
        with self._lock:
            if not self._thread.is_alive():  # or it would wait for ever
                raise MachineError(STOPPED)
            self._order(lambda: self._queue.append(work))
        return work

    def _order(self, order: Callable[[], None] | None) -> None:
        self._orders.put(order)
        self._wake.send_bytes(b"")

    def _run(self) -> None:
        while True:
            try:
                self._assign()
                children = self._processes.children if self._processes else []
                busy = self._assigned()
                ready = wait([self._woken, *children], WATCH_SECONDS if busy else IDLE_SECONDS)  # type: ignore[list-item]
                if self._woken in ready:
                    self._woken.recv_bytes()
                    if (order := self._orders.get()) is None:
                        break
                    order()
                elif ready or busy:
                    self._watch(ready)
                else:
                    self._stop()
            except Exception as error:  # or whoever waits would wait for ever
                self._fail([*self._queue, *self._assigned()], explained(error))
        self._fail([*self._queue, *self._assigned()], MachineError(STOPPED))
        self._stop()

    def _assign(self) -> None:
        if self._queue and not self._processes:
            self._start()
        assign(self._queue, self._workers)

    def _watch(self, ready: list[Any]) -> None:
        """Take in what the workers say, and notice any that has died or hangs."""
        assert self._processes
        server = [Assignment(child) for child in self._processes.children[self._size :]]
        for worker in (*self._workers, *server):
            child = worker.child
            try:
                if child in ready:
                    _take_in(worker, child.receive())
                elif work := worker.work:
                    refuse_hang(child, work[0].step_timeout)
            except ChildDied as death:
                self._lost(worker, death)
                return
            except EvalsvcError as error:
                self._fail(self._assigned() if worker in server else worker.work, error)
                self._stop()
                return

    def _lost(self, worker: Assignment, death: ChildDied) -> None:
        position, assigned = worker.child.position, self._assigned()
        if position[STEP] != IDLE and death.status != -signal.SIGKILL:
            self._fail(worker.work, crash_fault(worker.child, death))
        elif assigned:
            log.warning("A worker process %s; its unfinished episodes are played again.", death.how)
            for work in assigned:
                work.losses += 1
            killed = death.status == -signal.SIGKILL
            advice = "That may be for lack of memory: use fewer --workers. " * killed
            self._fail(
                [work for work in assigned if work.losses == ATTEMPTS],
                MachineError(
                    f"Worker processes died {ATTEMPTS} times; the last {death.how}. {advice}"
                    "Finished episodes are kept for the next try."
                ),
            )
        self._stop()

    def _fail(self, failed: list[Work], error: EvalsvcError) -> None:
        if any(work in failed for work in self._assigned()):
            self._stop()
        self._queue = [work for work in self._queue if work not in failed]
        for work in failed:
            work.events.put(error)

    def _assigned(self) -> list[Work]:
        held = (work for one in self._workers for work in (one.call, *one.seeds.values()))
        return list(dict.fromkeys(work for work in held if work))

    def _start(self) -> None:
        targets = partial(_targets, self._size, self._served_provider)
        self._processes = Children(targets, self._size + bool(self._served_provider), WORKER_ENV)
        self._workers = list(map(Assignment, self._processes.children[: self._size]))

    def _stop(self) -> None:
        """Assigned work goes back to the front of the queue."""
        for worker in self._workers:
            for seed, work in worker.seeds.items():
                work.seeds.appendleft(seed)
        self._queue = list(dict.fromkeys([*self._assigned(), *self._queue]))
        processes, self._processes, self._workers = self._processes, None, []
        if processes:
            processes.close()


def _take_in(worker: Assignment, reply: Any) -> None:
    kind, content = reply
    if kind == READY and worker.call:
        worker.in_call = True
        worker.child.send_bytes(worker.call.message)
    elif worker.in_call and worker.call:
        worker.call.events.put(content)
        worker.call, worker.in_call, worker.heard_at = None, False, time.monotonic()
    else:
        (ended, steps), since, worker.heard_at = content, worker.heard_at, time.monotonic()
        for work in worker.work:
            own = [seed for seed in ended if worker.seeds.get(seed) is work]
            for seed in own:
                del worker.seeds[seed]
            work.worker_seconds += worker.heard_at - since
            work.events.put((own, steps))
            steps = 0


def _targets(workers: int, served_provider: str | None) -> list[Target]:
    from evalsvc.rollout.worker import worker_targets  # the parent needs none of its libraries

    return worker_targets(workers, served_provider)
