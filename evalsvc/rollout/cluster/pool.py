"""Plays episodes on a Dask cluster. Shards come back as values, so no file system is shared."""

import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from numpy.typing import NDArray

from evalsvc.rollout.cluster.client import LOST, Calls, Fleet
from evalsvc.rollout.cluster.worker import Station, Turn
from evalsvc.rollout.pool import Inference, OnProgress, Pool, Progress, Rollout, seats_for
from evalsvc.rollout.shards import write_shard
from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.errors import MachineError

MAX_LOSSES = 5
"""Of workers that held one episode or question, before it is taken to be what kills them."""

log = logging.getLogger("evalsvc")


class ClusterPool(Pool):
    """Each worker plays with a process for each of its threads. Workers may come and go.

    Bits can differ between kinds of CPU or GPU, so a run uses workers of one kind only.
    """

    def __init__(self, address: str, progress: Callable[[Progress], None] | None = None) -> None:
        super().__init__(progress)
        self._fleet = Fleet(address)
        self._chosen: dict[str, tuple[Engine, dict[str, Engine]]] = {}
        """By provider: the engine in use, and that of each worker met so far."""
        threads = self._fleet.threads()
        self.workers = sum(threads.values())
        try:
            self._fleet.check_libraries(threads)
        except MachineError:
            self._fleet.close()
            raise
        self._fleet.warm_up(threads)

    def engine(self, model: Path, device: Device) -> Engine:
        engines: dict[str, Engine] = {}
        for _ in range(MAX_LOSSES):
            self._fleet.wait_for_a_worker()
            threads = self._fleet.threads()
            if engines := self._engines(threads, model, device):
                break
        else:
            raise _too_many_losses()

        def merit(engine: Engine) -> tuple[bool, int, str]:
            alike = sum(threads[worker] for worker in engines if engines[worker] == engine)
            return engine.device == "cuda", alike, engine.device_name

        engine = max(engines.values(), key=merit)
        self.workers = merit(engine)[1]
        _name_the_unused(engines, engine)
        self._chosen[engine.provider] = (engine, engines)
        return engine

    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> None:
        try:
            self._play(rollout, seeds, folder, on_progress)
        except BaseException:
            self._fleet.dismiss()
            raise

    def infer(
        self, rollout: Rollout, observations: NDArray[Any], *, timed: bool = False
    ) -> Inference:
        question = partial(Station.infer, rollout=rollout, observations=observations, timed=timed)
        for _ in range(MAX_LOSSES):
            for answer in self._fleet.ask(
                [min(self._team(rollout))], rollout.model, question
            ).values():
                return cast(Inference, answer)
        raise _too_many_losses()

    def close(self) -> None:
        self._fleet.close()

    def _play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> None:
        queue, unfinished = deque(seeds), len(seeds)
        hands: dict[str, list[int]] = {}
        calls: Calls = {}
        pace: Counter[str] = Counter()
        losses: Counter[int] = Counter()
        while unfinished:
            team = self._team(rollout)
            for worker in hands.keys() - team.keys() - calls.keys():
                queue.extendleft(reversed(hands.pop(worker)))
            for worker in team.keys() - calls.keys():
                # Enough to fill every seat again if all end at once, but only a fair share.
                wanted = 2 * (team[worker] * seats_for(rollout) + pace[worker])
                share = math.ceil(unfinished * team[worker] / sum(team.values()))
                hand = hands.setdefault(worker, [])
                while queue and len(hand) < min(wanted, share):
                    hand.append(queue.popleft())
                if hand:
                    turn = partial(Station.turn, rollout=rollout, hand=tuple(hand))
                    calls[worker] = self._fleet.call(worker, rollout.model, turn)
            for worker, answer in self._fleet.answers(calls).items():
                hand = hands.pop(worker)
                if answer is LOST:
                    log.warning("Worker %s was lost; its episodes are played again.", worker)
                    losses.update(hand)
                    if any(losses[seed] >= MAX_LOSSES for seed in hand):
                        raise _too_many_losses()
                    answer = Turn({}, [], 0)
                for seed, shard in answer.shards.items():
                    write_shard(folder, seed, shard)
                hands[worker], pace[worker] = answer.playing, len(answer.shards)
                begun = {*answer.shards, *answer.playing}
                queue.extendleft(seed for seed in reversed(hand) if seed not in begun)
                unfinished -= len(answer.shards)
                on_progress(len(answer.shards), answer.steps)

    def _team(self, rollout: Rollout) -> dict[str, int]:
        """The threads of each worker that would compute the rollout as the chosen engine does."""
        device: Device = "cuda" if rollout.provider == CUDA_PROVIDER else "cpu"
        if rollout.provider not in self._chosen:
            self.engine(rollout.model, device)
        engine, engines = self._chosen[rollout.provider]
        for _ in range(MAX_LOSSES):
            if not (threads := self._fleet.threads()):
                self._fleet.wait_for_a_worker()
                continue
            # With auto, one that has no GPU is left out instead of failing the run.
            wish: Device = "auto" if device == "cuda" else "cpu"
            joined = self._engines(threads.keys() - engines.keys(), rollout.model, wish)
            _name_the_unused(joined, engine)
            engines |= joined
            if team := {one: threads[one] for one in threads if engines.get(one) == engine}:
                return team
        raise MachineError(
            f"The cluster has no worker left with {engine.device_name}, on which this run began. "
            "Start one, or run again to use the others."
        )

    def _engines(self, workers: Collection[str], model: Path, device: Device) -> dict[str, Engine]:
        self._fleet.check_libraries(workers)
        return self._fleet.ask(workers, model, partial(Station.engine, model=model, device=device))


def _name_the_unused(engines: dict[str, Engine], chosen: Engine) -> None:
    for worker, engine in engines.items():
        if engine != chosen:
            log.warning(
                "Worker %s is left out: its %s could give other bits than this run's %s.",
                *(worker, engine.device_name, chosen.device_name),
            )


def _too_many_losses() -> MachineError:
    return MachineError(
        f"{MAX_LOSSES} workers in a row were lost over the same work. See their logs and give "
        "them more memory, then run again; finished episodes are kept."
    )
