"""Trains a study's cells side by side: in local processes, or on a Dask cluster."""

import tempfile
from collections import deque
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from evalsvc_trainer.plan import Plan
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.settings import TabularSettings

from evalsvc.spec.options import Device
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.child_process import Channel, ChildDied, Children, start_child
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError
from evalsvc.system.files import atomic_path

Trained = Generator[tuple[Path, TrainingRun | BadInput], None, None]
"""Each folder as it finishes, with its record or with why it has none. Closing stops the rest."""


def train_locally(
    plans: Mapping[Path, Plan], store: Store, device: Device, workers: int
) -> Trained:
    waiting, busy = deque(plans), dict[Any, tuple[Children, Path]]()
    serve = partial(_serve, store.db, store.evidence, device)

    def assign(process: Children) -> None:
        folder = waiting.popleft()
        process.children[0].send((folder, plans[folder]))
        busy[process.children[0]] = process, folder

    with ExitStack() as processes:
        try:
            while waiting or busy:
                while waiting and len(busy) < workers:
                    assign(processes.enter_context(start_child(serve)))
                process, folder = busy.pop(wait(busy)[0])
                outcome = process.children[0].receive()[0]
                # A fresh process for each network, so that its peak memory is its own.
                if waiting and isinstance(plans[folder].settings, TabularSettings):
                    assign(process)
                else:
                    process.close()
                yield folder, outcome
        except ChildDied as death:
            raise MachineError(
                f"A training process {death.how}, perhaps for lack of memory. "
                "Run the study again with fewer --workers; it goes on from its saves."
            ) from None
        finally:
            for child in busy:
                child.send(None)  # any message tells it to save and stop
            for child in busy:
                with suppress(EvalsvcError):
                    child.receive()


def _serve(db: Path, evidence: Path, device: Device, parent: Channel) -> None:
    from evalsvc_trainer.dqn.hardware import keep_freed_memory
    from evalsvc_trainer.training import run_training

    keep_freed_memory()
    while cell := parent.receive():
        outcome: TrainingRun | BadInput
        try:
            outcome = run_training(
                RunFolder(cell[0]),
                cell[1].manifest().stated | {"env": cell[1].env},
                Store(db, evidence),
                resume=True,
                device=device,
                watch=lambda *_: parent.connection.poll(),
            )
        except BadInput as error:
            outcome = error
        parent.send([outcome])


def train_on_cluster(
    plans: Mapping[Path, Plan], store: Store, device: Device, address: str
) -> Trained:
    """Checkpoints come back as values, so no file system is shared. A lost cell starts again."""
    from evalsvc.rollout.cluster.connection import Cluster

    with closing(Cluster(address)) as cluster:
        jobs = {folder: partial(_train_remotely, plan, device) for folder, plan in plans.items()}
        for folder, outcome in cluster.run_anywhere(jobs):
            if not isinstance(outcome, BadInput):
                outcome = _take_in(RunFolder(folder), plans[folder], store, *outcome)
            yield folder, outcome


def _train_remotely(plan: Plan, device: Device) -> tuple[TrainingRun, dict[int, bytes]] | BadInput:
    """In a process of its own, because a worker's threads would share torch's settings."""
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch, "scratch.duckdb"))
        [(_, record)] = train_locally({Path(scratch, "run"): plan}, store, device, 1)
        if isinstance(record, BadInput):
            return record
        return record, {saved.step: Path(saved.path).read_bytes() for saved in record.checkpoints}


def _take_in(
    folder: RunFolder, plan: Plan, store: Store, record: TrainingRun, files: dict[int, bytes]
) -> TrainingRun:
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
