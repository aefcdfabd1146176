"""Runs a plan to its end, or until told to stop: rounds, checkpoints, saves and the record."""

import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from evalsvc_trainer.device import Chosen, choose_device
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.deep import deep_method
from evalsvc_trainer.history import History
from evalsvc_trainer.method import Method
from evalsvc_trainer.muzero.settings import MuZeroSettings
from evalsvc_trainer.plan import Plan, make_plan
from evalsvc_trainer.r2d2.method import recurrent_method
from evalsvc_trainer.r2d2.settings import RecurrentSettings
from evalsvc_trainer.run_folder import RunFolder
from evalsvc_trainer.settings import DeepSettings, TabularSettings
from evalsvc_trainer.tabular import tabular_method

from evalsvc.checkpoints.native import write_checkpoint
from evalsvc.runtime.gpu import first_gpu
from evalsvc.runtime.hardware import host_facts, library_versions
from evalsvc.runtime.meters import MemoryMeter
from evalsvc.spec.atari import Pixels
from evalsvc.spec.options import Device
from evalsvc.spec.results.training_run import SavedStep, TrainingRun, TrainingStatus
from evalsvc.store.errors import writing_to
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import DEFAULT_DB, file_sha256

MAX_SECONDS_UNSAVED = 15 * 60
Watcher = Callable[[History, int], bool | None]
"""Called after each round with the history and the total steps. True saves and stops the run."""


def train(
    out: Path | str,
    *,
    resume: bool = False,
    device: Device = "auto",
    db: Path | str = DEFAULT_DB,
    evidence: Path | None = None,
    watch: Watcher | None = None,
    **settings: Any,
) -> TrainingRun:
    """Train into the folder `out`. `env`, `algo` and `steps` are needed; see `settings.py`."""
    folder, store = RunFolder(Path(out)), Store(Path(db), evidence)
    return run_training(folder, settings, store, resume=resume, device=device, watch=watch)


def run_training(
    folder: RunFolder,
    stated: dict[str, Any],
    store: Store,
    *,
    resume: bool,
    device: Device,
    watch: Watcher | None,
) -> TrainingRun:
    started = time.perf_counter()
    saved = folder.read_manifest()
    _refuse_to_overwrite(folder, resuming=resume and saved is not None)
    plan = make_plan(stated, saved if resume else None)
    if resume and saved and saved.finished:
        return saved.finished
    store.check()
    with MemoryMeter(first_gpu()) as meter:
        chosen, reason = choose_device(plan, device, (folder.read_state() or {}).get("device"))
        if isinstance(plan.settings, DeepSettings):
            plan = replace(plan, settings=hardware.fitted(plan.settings, chosen))
        with _method(plan, chosen) as method, folder.locked():
            _refuse_to_overwrite(folder, resuming=resume and saved is not None)  # now race-free
            folder.write_manifest(plan.manifest())
            session = _Session(plan, method, folder, meter, started)
            status = session.run(watch)
            record = store.commit(session.record(status, chosen, reason)).record
            if status == "finished":
                folder.write_manifest(plan.manifest().model_copy(update={"finished": record}))
    if status == "diverged":
        kept = record.checkpoints[-1].path if record.checkpoints else "none"
        raise BadInput(
            f"The loss or the weights became NaN or infinite near step {record.steps:,}, so the "
            f"run stopped. The last good checkpoint is {kept}. Try a smaller learning_rate, "
            "or reward_clip=true, in a new --out."
        )
    return record


def _refuse_to_overwrite(folder: RunFolder, *, resuming: bool) -> None:
    if folder.holds_a_run() and not resuming:
        ours = folder.read_manifest() is not None
        advice = "Add --resume to go on with it, or use" if ours else "Use"
        raise BadInput(f"{folder.path} already holds a run. {advice} another --out.")


def _method(plan: Plan, device: str) -> AbstractContextManager[Method]:
    if isinstance(plan.settings, RecurrentSettings):
        return recurrent_method(plan.settings, plan.protocol, plan.info, device)
    if isinstance(plan.settings, DeepSettings):
        return deep_method(plan.settings, plan.protocol, plan.info, device)
    if isinstance(plan.settings, MuZeroSettings):
        from evalsvc_trainer.muzero.method import muzero_method  # loads Numba

        return muzero_method(plan.settings, plan.protocol, plan.info, device)
    return tabular_method(plan.settings, plan.protocol, plan.info)


class _Session:
    """This process's part of a run."""

    def __init__(
        self, plan: Plan, method: Method, folder: RunFolder, meter: MemoryMeter, started: float
    ) -> None:
        self._plan, self._method, self._folder, self._meter = plan, method, folder, meter
        self._history = History()
        if state := folder.read_state():
            self._history = History.model_validate(state["history"])
            method.restore(state["method"])
        self._resumed_from = self._history.step or None
        self._origin = started - self._history.seconds
        self._saved_at = self._seconds()

    def run(self, watch: Watcher | None) -> TrainingStatus:
        history, total = self._history, self._plan.settings.steps
        for checkpoint_step in self._plan.settings.checkpoint_steps():
            while history.step < checkpoint_step:
                played = self._method.play_round(history.step, checkpoint_step)
                if not math.isfinite(played.loss_sum + played.q_sum + sum(played.scores)):
                    return "diverged"
                history.add(played, self._seconds(), total)
                stopping = bool(watch and watch(history, total)) and history.step < total
                checkpoint = history.step == checkpoint_step
                overdue = history.seconds - self._saved_at > MAX_SECONDS_UNSAVED
                if (checkpoint or stopping or overdue) and not self._save(checkpoint=checkpoint):
                    return "diverged"
                if stopping:
                    return "interrupted"
        return "finished"

    def record(self, status: TrainingStatus, device: Chosen, reason: str) -> TrainingRun:
        settings, history = self._plan.settings, self._history
        history.add_point()
        self._note_peaks()
        seconds = self._seconds()
        losses = [point.loss for point in history.curve if point.loss is not None]
        return TrainingRun(
            run_id=os.urandom(8).hex(),
            created_at=datetime.now(UTC),
            status=status,
            algorithm=settings.name or settings.algo,
            env_id=settings.env,
            seed=settings.seed,
            steps=history.step,
            updates=history.updates,
            resumed_from_step=self._resumed_from,
            parameters=self._method.weights().network.parameters,
            device=device,
            precision="fp64" if isinstance(settings, TabularSettings) else settings.precision,
            wall_seconds=seconds,
            steps_per_second=history.step / seconds,
            final_loss=losses[-1] if losses else None,
            peak_ram_bytes=history.peak_ram_bytes,
            peak_vram_bytes=history.peak_vram_bytes if device == "cuda" else None,
            out=str(self._folder.path),
            settings=settings.model_dump(mode="json"),
            versions=library_versions() | library_versions(("torch",)),
            host=host_facts() | {"device_reason": reason},
            command=self._plan.command(self._folder.path),
            checkpoints=tuple(history.checkpoints),
            curve=tuple(history.curve),
        )

    def _save(self, *, checkpoint: bool) -> bool:
        """False, and nothing is written, if the weights are no longer finite."""
        plan, history = self._plan, self._history
        weights = self._method.weights()
        if not all(np.isfinite(array).all() for array in weights.arrays.values()):
            return False
        if checkpoint:
            path = self._folder.checkpoint(history.step)
            with writing_to(path):
                write_checkpoint(
                    path,
                    weights,
                    algorithm=plan.settings.name or plan.settings.algo,
                    training=plan.facts,
                    play=plan.play,
                    pixels=Pixels(),
                    step=history.step,
                    seed=plan.settings.seed,
                )
            saved = SavedStep(step=history.step, path=str(path), checkpoint_id=file_sha256(path))
            history.checkpoints.append(saved)
        if history.step < plan.settings.steps:
            self._note_peaks()
            state = {"history": history.model_dump(mode="json"), "method": self._method.state()}
            self._folder.write_state(state)
        self._saved_at = self._seconds()
        return True

    def _note_peaks(self) -> None:
        history, meter = self._history, self._meter
        meter.sample()
        history.peak_ram_bytes = max(history.peak_ram_bytes, meter.peak_ram_bytes)
        if meter.peak_vram_bytes:
            history.peak_vram_bytes = max(history.peak_vram_bytes or 0, meter.peak_vram_bytes)

    def _seconds(self) -> float:
        return time.perf_counter() - self._origin
