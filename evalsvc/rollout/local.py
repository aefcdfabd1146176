"""Plays episodes on this machine: a process a core, dealt seeds from one queue."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from numpy.typing import NDArray

from evalsvc.rollout.crew import Crew, WorkerLost
from evalsvc.rollout.pool import Inference, OnProgress, Pool, Progress, Rollout, seats_for
from evalsvc.runtime.engine import CUDA_PROVIDER, choose_engine
from evalsvc.runtime.gpu import first_gpu
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.errors import MachineError

if TYPE_CHECKING:
    from evalsvc.rollout.player import Player

ATTEMPTS = 3
Result = TypeVar("Result")
log = logging.getLogger("evalsvc")


class LocalPool(Pool):
    """Starts its workers at once, so that they load while the checkpoint is read.

    Models on `fed_provider` run in one shared process; by default that is CUDA, given a GPU.
    """

    def __init__(
        self,
        workers: int,
        progress: Callable[[Progress], None] | None = None,
        fed_provider: str | None = None,
    ) -> None:
        super().__init__(progress)
        self.workers = workers
        self._fed_provider = fed_provider or (CUDA_PROVIDER if first_gpu() else None)
        self._crew: Crew | None = Crew(workers, self._fed_provider)

    def engine(self, model: Path, device: Device) -> Engine:
        return choose_engine(device, lambda: self._ask("open", model, CUDA_PROVIDER))

    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> None:
        unfinished = dict.fromkeys(seeds)

        def play_unfinished(crew: Crew) -> None:
            for ended, steps in _deal(crew, rollout, deque(unfinished), folder):
                for seed in ended:
                    del unfinished[seed]
                on_progress(len(ended), steps)

        self._with_crew(play_unfinished)

    def infer(
        self, rollout: Rollout, observations: NDArray[Any], *, timed: bool = False
    ) -> Inference:
        return cast(Inference, self._ask("infer", rollout, observations, timed))

    def each(self, calls: Sequence[Callable[["Player"], Result]]) -> list[Result]:
        """Make pure calls on whichever workers are free; the results are in the calls' order."""
        return self._with_crew(lambda crew: _share_out(crew, calls))

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.stop()

    def _ask(self, *question: object) -> Any:
        def ask(crew: Crew) -> Any:
            crew.send(crew.workers[0], *question)
            return crew.receive(crew.workers[0])

        return self._with_crew(ask)

    def _with_crew(self, work: Callable[[Crew], Result]) -> Result:
        """Work is pure, so after a lost worker a new crew can simply do it again."""
        for _ in range(ATTEMPTS):
            self._crew = self._crew or Crew(self.workers, self._fed_provider)
            try:
                return work(self._crew)
            except WorkerLost:
                log.warning("A worker process died; its unfinished episodes are played again.")
                self.close()
            except BaseException:
                self.close()
                raise
        raise MachineError(
            f"Worker processes died {ATTEMPTS} times, perhaps for lack of memory. "
            "Run again with fewer --workers; finished episodes are kept."
        )


def _share_out(crew: Crew, calls: Sequence[object]) -> list[Any]:
    results: list[Any] = [None] * len(calls)
    waiting, busy = deque(range(len(calls))), dict[Connection, int]()
    while waiting or busy:
        for worker in crew.workers:
            if waiting and worker not in busy:
                busy[worker] = waiting.popleft()
                crew.send(worker, "call", calls[busy[worker]])
        for worker in cast(list[Connection], wait(busy)):
            results[busy.pop(worker)] = crew.receive(worker)
    return results


def _deal(
    crew: Crew, rollout: Rollout, seeds: deque[int], folder: Path
) -> Iterator[tuple[list[int], int]]:
    """Keep every seat filled, yielding the seeds that ended and the steps played meanwhile."""
    workers = crew.workers[: len(seeds)]
    hands: dict[Connection, list[int]] = {worker: [] for worker in workers}
    for place in range(min(len(seeds), seats_for(rollout) * len(workers))):
        hands[workers[place % len(workers)]].append(seeds.popleft())
    for worker, hand in hands.items():
        crew.send(worker, "play", rollout, folder)
        crew.send(worker, "deal", *hand)
    in_play = {worker: len(hand) for worker, hand in hands.items()}
    while in_play:
        for worker in cast(list[Connection], wait(in_play)):
            ended, steps = crew.receive(worker)
            hand = [seeds.popleft() for _ in range(min(len(ended), len(seeds)))]
            in_play[worker] += len(hand) - len(ended)
            if hand:
                crew.send(worker, "deal", *hand)
            elif not in_play[worker]:
                crew.send(worker, "rest")
                del in_play[worker]
            yield ended, steps
