"""The scheduler's rule: which worker takes which of the queued work."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evalsvc.system.child_process import Child
from evalsvc.system.errors import EvalsvcError

STARTED = "started"


@dataclass(eq=False, kw_only=True)
class Work:
    """A call for one worker, or seeds to play into `folder`."""

    message: bytes
    step_timeout: float
    folder: Path | None = None
    seeds: deque[int] = field(default_factory=deque)
    """Those that no worker has."""
    batch_size: int = 0
    workers: int = 0
    interrupts: bool = False
    """The call touches no game, so a worker may take it between two rounds of play."""
    worker_seconds: float = 0.0
    losses: int = 0
    events: SimpleQueue[Any] = field(default_factory=SimpleQueue)

    def next_event(self) -> Any:
        """A call's result. Else `STARTED` once no seed waits, or (ended seeds, steps played)."""
        if isinstance(event := self.events.get(), EvalsvcError):
            raise event
        return event


@dataclass(eq=False)
class Assignment:
    """The work that is assigned to one worker."""

    child: Child
    folder: Path | None = None
    seeds: dict[int, Work] = field(default_factory=dict)
    call: Work | None = None
    in_call: bool = False
    heard_at: float = 0.0

    @property
    def work(self) -> list[Work]:
        """What it is doing now, and so what a failure is blamed on."""
        if self.call and (self.in_call or not self.seeds):
            return [self.call]
        return list(dict.fromkeys(self.seeds.values()))


def assign(queue: list[Work], workers: list[Assignment]) -> None:
    """Sends the workers all that they can take now, oldest first, and drops it from `queue`."""
    unfinished = sum(len(work.seeds) for work in queue) + sum(len(one.seeds) for one in workers)
    for work in list(queue):
        if _assign_seeds(work, workers, unfinished) if work.folder else _assign_call(work, workers):
            queue.remove(work)


def _assign_call(work: Work, workers: list[Assignment]) -> bool:
    able = [one for one in workers if not one.call and (work.interrupts or not one.seeds)]
    if able:
        worker = min(able, key=lambda one: bool(one.seeds))
        worker.call = work
        # The call follows once it listens: a long message to a hung worker would block.
        worker.child.send(("call", None))
    return bool(able)


def _assign_seeds(work: Work, workers: list[Assignment], unfinished: int) -> bool:
    # Batches are full while there is work for all. Then they shrink, so that all end together.
    most = min(work.batch_size, math.ceil(unfinished / work.workers))
    free = [worker for worker in workers[: work.workers] if not worker.call]
    idle = [worker for worker in free if not worker.seeds]
    able = [one for one in free if one.seeds and one.folder == work.folder]
    able += idle[: math.ceil(len(work.seeds) / most)]
    given: dict[Assignment, list[int]] = {}
    while work.seeds and able:
        worker = min(able, key=lambda one: len(one.seeds))
        if len(worker.seeds) >= most or work.seeds[0] in worker.seeds:
            break
        worker.seeds[seed := work.seeds.popleft()] = work
        given.setdefault(worker, []).append(seed)
    for worker, seeds in given.items():
        if len(worker.seeds) == len(seeds):
            worker.folder, worker.heard_at = work.folder, time.monotonic()
            worker.child.send(("rollout", work.message))
        worker.child.send(("seeds", seeds))
    if not work.seeds:
        work.events.put(STARTED)
    return not work.seeds
