"""What runs on a Dask worker. A client's tasks share one local pool, whose batches refill."""

import asyncio
import pickle
import shutil
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from distributed import Worker, get_worker, secede

from evalsvc.rollout.cluster.user_files import differing_modules
from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.shards import read_shard, shard_path
from evalsvc.runtime.engine import engine_on
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.errors import MachineError
from evalsvc.system.files import atomic_path

_pools: dict[Path, LocalPool] = {}
"""By the folder that a worker keeps for a client."""
_in_use: Counter[Path] = Counter()
"""How many tasks need each model's file."""
_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class OtherEngine:
    """In place of a result, from a worker that could give other bits."""

    worker: str
    engine: Engine


def run_task(client: str, onnx: bytes, engine: Engine, task: bytes) -> Any:
    """`task` is a pickled rollout, then a function below with its further arguments."""
    rollout, function, *arguments = pickle.loads(task)
    worker = get_worker()
    if (found := engine_on(engine.device, rollout.precision)) != engine:
        return OtherEngine(worker.address, found)
    home = Path(worker.local_directory, client)
    model = home / "models" / rollout.model.name
    with _lock:
        pool = _pools[home] = _pools.get(home) or LocalPool(worker.state.nthreads)
        if not model.exists():
            with atomic_path(model, durable=False) as draft:
                draft.write_bytes(onnx)
        _in_use[model] += 1
    try:
        return function(pool, home, replace(rollout, model=model), *arguments)
    finally:
        with _lock:
            _in_use[model] -= 1
            if not _in_use[model]:
                del _in_use[model]
                model.unlink(missing_ok=True)


def play(
    pool: LocalPool,
    home: Path,
    rollout: Rollout,
    seeds: Sequence[int],
    name: str,
    modules: dict[str, str],
) -> tuple[dict[int, bytes], int, float]:
    """The shards, steps and workers' seconds. The next task starts once all these episodes have."""
    folder, steps = home / name, []
    if modules and not folder.exists():
        check = partial(differing_modules, rollout, modules)
        if differing := pool.each([check], rollout.step_timeout)[0]:
            raise MachineError(
                f"Worker {get_worker().address} has another {differing[0]} than this machine, so "
                "it would play other episodes. Give it the same copy of your code."
            )
    seconds = pool.play(
        rollout, seeds, folder, lambda _, played: steps.append(played), cache(secede)
    )
    shards = {seed: read_shard(folder, seed) for seed in seeds}
    for seed in seeds:
        shard_path(folder, seed).unlink()
    return shards, sum(steps), seconds


def call(pool: LocalPool, _: Path, rollout: Rollout, method: str, *arguments: object) -> Any:
    return pool.call(method, rollout, *arguments)


async def dismiss(client: str, dask_worker: Worker) -> None:
    home = Path(dask_worker.local_directory, client)
    if pool := _pools.pop(home, None):
        await asyncio.to_thread(pool.close)
        shutil.rmtree(home, ignore_errors=True)
