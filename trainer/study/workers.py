"""Trains a study's cells side by side: in local processes, or on a Dask cluster."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from multiprocessing.synchronize import Event
from pathlib import Path

from evalsvc_trainer.plan import Plan
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.settings import DeepSettings

from evalsvc.spec.options import Device
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, MachineError
from evalsvc.system.files import atomic_path

Trained = Generator[tuple[Path, TrainingRun | BadInput], None, None]
"""Each folder as it finishes, with its record or with why it has none. Closing stops the rest."""

_stop: Event


def train_locally(
    plans: Mapping[Path, Plan], store: Store, device: Device, workers: int
) -> Trained:
    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    # A fresh process for each network, so that its peak memory is its own.
    deep = any(isinstance(plan.settings, DeepSettings) for plan in plans.values())
    pool = ProcessPoolExecutor(
        workers, context, _begin, (stop,), max_tasks_per_child=1 if deep else None
    )
    try:
        futures = {
            pool.submit(_train_here, folder, plan, store.db, store.evidence, device): folder
            for folder, plan in plans.items()
        }
        for future in as_completed(futures):
            yield futures[future], future.result()
    except BrokenProcessPool:
        raise MachineError(
            "A training process was killed, perhaps for lack of memory. "
            "Run the study again with fewer --workers; it goes on from its saves."
        ) from None
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _begin(stop: Event) -> None:
    """The parent says when to save and stop. If it is killed, this process ends too."""
    global _stop
    _stop = stop
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def follow_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _train_here(
    folder: Path, plan: Plan, db: Path, evidence: Path, device: Device
) -> TrainingRun | BadInput:
    if _stop.is_set():  # it was queued before the stop, and nobody reads its result
        return BadInput("The study was stopped.")
    from evalsvc_trainer.dqn.hardware import keep_freed_memory
    from evalsvc_trainer.training import run_training

    keep_freed_memory()
    try:
        return run_training(
            RunFolder(folder),
            plan.manifest().stated,
            Store(db, evidence),
            resume=True,
            device=device,
            watch=lambda *_: _stop.is_set(),
        )
    except BadInput as error:
        return error


def train_on_cluster(
    plans: Mapping[Path, Plan], store: Store, device: Device, address: str
) -> Trained:
    """Checkpoints come back as values, so no file system is shared. A lost cell starts again."""
    from evalsvc.rollout.cluster.client import Fleet

    with closing(Fleet(address)) as fleet:
        fleet.wait_for_a_worker()
        fleet.check_libraries(fleet.threads())
        jobs = {
            folder: partial(_train_remotely, [*plan.arguments(), "--device", device])
            for folder, plan in plans.items()
        }
        for folder, outcome in fleet.run_anywhere(jobs):
            if isinstance(outcome, MachineError):
                raise outcome
            if not isinstance(outcome, BadInput):
                outcome = _take_in(RunFolder(folder), plans[folder], store, *outcome)
            yield folder, outcome


def _train_remotely(arguments: list[str]) -> tuple[str, dict[int, bytes]] | BadInput | MachineError:
    """In a process of its own, because a worker's threads would share torch's settings."""
    with tempfile.TemporaryDirectory() as scratch:
        places = ["--out", f"{scratch}/run", "--db", f"{scratch}/scratch.duckdb"]
        command = [sys.executable, "-m", "evalsvc", "train", *arguments, *places, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            message = done.stderr.strip().rpartition("\n")[2].removeprefix("Error: ")
            if done.returncode == BadInput.exit_code:
                return BadInput(message)
            return MachineError(
                f"Training on a worker ended with status {done.returncode}. {message}"
            )
        checkpoints = TrainingRun.model_validate_json(done.stdout).checkpoints
        return done.stdout, {saved.step: Path(saved.path).read_bytes() for saved in checkpoints}


def _take_in(
    folder: RunFolder, plan: Plan, store: Store, document: str, files: dict[int, bytes]
) -> TrainingRun:
    record = TrainingRun.model_validate_json(document)
    here = {
        "out": str(folder.path),
        "command": plan.command(folder.path),
        "checkpoints": tuple(
            saved.model_copy(update={"path": str(folder.checkpoint(saved.step))})
            for saved in record.checkpoints
        ),
    }
    with folder.locked():
        folder.write_manifest(plan.manifest())
        for step, content in files.items():
            with writing_to(folder.path), atomic_path(folder.checkpoint(step)) as unfinished:
                unfinished.write_bytes(content)
        record = store.commit(record.model_copy(update=here)).record
        folder.write_manifest(plan.manifest().model_copy(update={"finished": record}))
    return record
