"""A Dask worker's side of `--cluster`: the local worker processes, played a short turn at a time.

The processes play on between turns. A turn names every seed that the station should hold, so one
that has lost its state simply starts those episodes again.
"""

import asyncio
import pickle
import shutil
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from distributed import Worker, get_worker
from numpy.typing import NDArray

from evalsvc.rollout.crew import Crew
from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import Inference, Rollout, seats_for
from evalsvc.rollout.shards import shard_path
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.files import atomic_path

TURN_SECONDS = 1.0
IDLE_SECONDS = 120.0
"""After this long with no call, the client is taken for dead and its processes are stopped."""
MODELS_KEPT = 16


class ModelMissing(Exception):
    """The worker was restarted, or has dropped the model to make room."""


@dataclass(frozen=True, slots=True)
class Turn:
    shards: dict[int, bytes]
    playing: list[int]
    """The seeds that have begun. Those neither here nor in `shards` are given back."""
    steps: int


class Station(LocalPool):
    """One client's processes on one worker. A model's path counts only by its name."""

    def __init__(self, worker: Worker, client: str) -> None:
        super().__init__(worker.state.nthreads)
        self._models = _models(worker)
        self._folder = Path(worker.local_directory, client)
        self.lock = threading.Lock()
        self.expiry: threading.Timer | None = None
        self._hands: dict[Connection, set[int]] = {}

    def engine(self, model: Path, device: Device) -> Engine:
        return super().engine(self._copy_of(model), device)

    def infer(
        self, rollout: Rollout, observations: NDArray[Any], *, timed: bool = False
    ) -> Inference:
        here = replace(rollout, model=self._copy_of(rollout.model))
        return super().infer(here, observations, timed=timed)

    def turn(self, rollout: Rollout, hand: Sequence[int]) -> Turn:
        here = replace(rollout, model=self._copy_of(rollout.model))
        return self._with_crew(lambda crew: self._turn(crew, here, hand))

    def close(self) -> None:
        super().close()
        self._hands = {}
        shutil.rmtree(self._folder, ignore_errors=True)

    def _turn(self, crew: Crew, rollout: Rollout, hand: Sequence[int]) -> Turn:
        begun = set(self._playing())
        waiting = deque(seed for seed in hand if seed not in begun)
        shards: dict[int, bytes] = {}
        seats = seats_for(
            rollout
        )  # once, for it looks at a file that may be dropped during the turn
        deadline, steps = time.monotonic() + TURN_SECONDS, 0
        while (
            self._seat(crew, rollout, waiting, seats) and (left := deadline - time.monotonic()) > 0
        ):
            for process in cast(list[Connection], wait(self._hands, left)):
                ended, played = crew.receive(process)
                steps += played
                shards |= {seed: self._take_shard(seed) for seed in ended}
                self._hands[process].difference_update(ended)
                if not self._hands[process]:
                    crew.send(process, "rest")
                    del self._hands[process]
        return Turn(shards, self._playing(), steps)

    def _seat(self, crew: Crew, rollout: Rollout, waiting: deque[int], seats: int) -> bool:
        """Deal to the emptiest processes; tells whether anything is in play."""
        while waiting:
            process = min(crew.workers, key=lambda one: len(self._hands.get(one, ())))
            if process not in self._hands:
                crew.send(process, "play", rollout, self._folder)
            elif len(self._hands[process]) >= seats:
                break
            self._hands.setdefault(process, set()).add(waiting[0])
            crew.send(process, "deal", waiting.popleft())
        return bool(self._hands)

    def _playing(self) -> list[int]:
        return sorted(seed for hand in self._hands.values() for seed in hand)

    def _take_shard(self, seed: int) -> bytes:
        path = shard_path(self._folder, seed)
        shard = path.read_bytes()
        path.unlink()
        return shard

    def _copy_of(self, model: Path) -> Path:
        if not _touch(self._models / model.name):
            self.close()  # The client takes all that was in play here as lost.
            raise ModelMissing
        return self._models / model.name


_stations: dict[tuple[str, str], Station] = {}
_stations_lock = threading.Lock()


def visit(client: str, call: bytes) -> Any:
    """The Dask task: makes the pickled `call` on the client's station on this worker."""
    worker = get_worker()
    key = (worker.address, client)
    with _stations_lock:
        station = _stations[key] = _stations.get(key) or Station(worker, client)
    with station.lock:
        if station.expiry:
            station.expiry.cancel()
        try:
            return pickle.loads(call)(station)
        finally:
            station.expiry = threading.Timer(IDLE_SECONDS, _retire, (key, station))
            station.expiry.daemon = True
            station.expiry.start()


async def dismiss(client: str, dask_worker: Worker) -> None:
    key = (dask_worker.address, client)
    if station := _stations.get(key):
        await asyncio.to_thread(_retire, key, station)


def has_model(name: str, dask_worker: Worker) -> bool:
    return _touch(_models(dask_worker) / name)


def keep_model(name: str, onnx: bytes, dask_worker: Worker) -> None:
    folder = _models(dask_worker)
    with atomic_path(folder / name, durable=False) as partial:
        partial.write_bytes(onnx)
    for old in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-MODELS_KEPT]:
        old.unlink()


def _retire(key: tuple[str, str], station: Station) -> None:
    with station.lock:
        if station.expiry:
            station.expiry.cancel()
        station.close()
        _stations.pop(key, None)


def _models(worker: Worker) -> Path:
    return Path(worker.local_directory, "evalsvc-models")


def _touch(path: Path) -> bool:
    """Mark a model as just used, if it is there."""
    if found := path.exists():
        path.touch()
    return found
