"""Plays episodes on a Dask cluster, which queues, balances and retries them, and sends the models.

Shards come back as values, so no file system is shared.
"""

# Dask annotates only part of its client.
# mypy: disable-error-code="no-untyped-call"

import logging
import math
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from evalsvc.rollout.cluster.connection import Cluster, version_differences
from evalsvc.rollout.cluster.user_files import module_hashes
from evalsvc.rollout.pool import OnProgress, Pool, Progress, Rollout
from evalsvc.rollout.shards import write_shard
from evalsvc.runtime.engine import ChosenEngine, choose_engine
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine, Precision
from evalsvc.system.child_process import pickled
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

from evalsvc.rollout.cluster import tasks  # isort: skip (after the import that explains no Dask)

TASKS_A_BATCH, WATCH_SECONDS, MODELS_KEPT = 4, 2, 8
log = logging.getLogger("evalsvc")


class ClusterPool(Pool):
    """Each worker plays with a process for each of its threads. Workers may come and go.

    Bits can differ between kinds of CPU or GPU, so a run uses workers of one kind only.
    """

    def __init__(self, address: str, progress: Callable[[Progress], None] | None = None) -> None:
        super().__init__(progress)
        self._cluster, self._name = Cluster(address), f"evalsvc-{uuid.uuid4().hex}"
        self._engines: dict[tuple[str, Precision], Engine] = {}
        self._left_out: dict[str, set[str]] = {}
        """By provider."""
        self._model = lru_cache(MODELS_KEPT)(self._send_model)
        self.workers = sum(self._cluster.threads().values())

    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> float:
        worker_seconds = 0.0
        size = math.ceil(min(rollout.batch_size, len(seeds) / self.workers) / TASKS_A_BATCH)
        parts = (list(seeds[at : at + size]) for at in range(0, len(seeds), size))
        modules = module_hashes(rollout)
        for shards, steps, seconds in self._results(
            rollout, [(tasks.play, one, folder.name, modules) for one in parts]
        ):
            for seed, shard in shards.items():
                write_shard(folder, seed, shard)
            on_progress(list(shards), steps)
            worker_seconds += seconds
        return worker_seconds

    def call(self, method: str, rollout: Rollout, *arguments: object) -> Any:
        # Ahead of the next checkpoints' episodes, since a run is being recorded.
        [result] = self._results(rollout, [(tasks.call, method, *arguments)], priority=1)
        return result

    def close(self) -> None:
        self._dismiss()
        self._cluster.close()

    def _choose_engine(
        self, device: Device, multiply_adds: int, precision: Precision
    ) -> ChosenEngine:
        threads = self._cluster.threads()
        answers = self._cluster.ask_each(choose_engine, device, multiply_adds, precision)
        offers = {
            worker: one for worker, one in answers.items() if not isinstance(one, EvalsvcError)
        }
        if not offers:
            raise next(iter(answers.values()), MachineError("The workers were lost. Run it again."))
        alike: Counter[str] = Counter()
        for worker, (engine, _) in offers.items():
            alike[engine.digest()] += threads.get(worker, 0)
        chosen: ChosenEngine = max(
            offers.values(),
            key=lambda one: (one[0].device == "cuda", alike[one[0].digest()], one[0].device_name),
        )
        self._engines[chosen[0].provider, precision] = chosen[0]
        self.workers = alike[chosen[0].digest()] or 1
        return chosen

    def _results(
        self, rollout: Rollout, work: list[tuple[Any, ...]], priority: int = 0
    ) -> Iterator[Any]:
        """Of each function with its arguments, as they finish."""
        if (rollout.provider, rollout.precision) not in self._engines:
            self._choose_engine("cpu", 0, rollout.precision)
        engine = self._engines[rollout.provider, rollout.precision]
        left_out = self._left_out.setdefault(rollout.provider, set())
        finished: SimpleQueue[Any] = SimpleQueue()
        running = {}

        def submit(task: bytes) -> None:
            future = self._cluster.client.submit(
                tasks.run_task,
                *(self._name, self._model(rollout.model), engine, task),
                key=f"evalsvc-{uuid.uuid4().hex}",
                priority=priority,
                workers=self._able(engine, left_out) if left_out else None,
                # A worker that refuses a task is refused in turn, so Dask may place it anywhere.
                allow_other_workers=bool(left_out),
            )
            running[future] = task
            future.add_done_callback(finished.put)

        # Pickled here, so that a factory's fault is not taken for the cluster's.
        pickles = [pickled((rollout, *one)) for one in work]
        try:
            with self._cluster.explaining():
                for task in pickles:
                    submit(task)
                while running:
                    try:
                        future = finished.get(timeout=WATCH_SECONDS)
                    except Empty:
                        self._able(engine, left_out)
                        continue
                    task, result = running.pop(future), future.result()
                    future.release()
                    if isinstance(result, tasks.OtherEngine):
                        _leave_out(result, engine, left_out)
                        submit(task)
                    else:
                        yield result
        except BaseException as error:
            for future in running:
                future.release()
            if not isinstance(error, BadInput):  # other checkpoints may be in play
                self._dismiss()
            raise

    def _able(self, engine: Engine, left_out: set[str]) -> list[str]:
        if able := sorted(self._cluster.threads().keys() - left_out):
            return able
        raise MachineError(
            f"The cluster has no worker left with {engine.device_name}, on which this run began. "
            "Start one, or run again to use the others."
        )

    def _send_model(self, model: Path) -> Any:
        """As a task's result, which Dask can make again if its workers are lost."""
        with warnings.catch_warnings(action="ignore"):  # of a large graph
            return self._cluster.client.submit(bytes, model.read_bytes(), key=f"onnx-{model.stem}")

    def _dismiss(self) -> None:
        """Stop this client's processes on every worker. A later task starts new ones."""
        name, self._name = self._name, f"evalsvc-{uuid.uuid4().hex}"
        if self._cluster.client.status == "running":
            with suppress(MachineError):
                self._cluster.ask_each(tasks.dismiss, name)


def _leave_out(other: tasks.OtherEngine, engine: Engine, left_out: set[str]) -> None:
    if other.worker not in left_out:
        left_out.add(other.worker)
        unlike = version_differences(other.engine.versions, engine.versions)
        if other.engine.device_name != engine.device_name:
            unlike = f"{other.engine.device_name} against {engine.device_name}"
        log.warning("Worker %s is left out, as it could give other bits: %s.", other.worker, unlike)
