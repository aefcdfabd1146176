"""A run's output folder: whose it is, its checkpoints, and the state from which it resumes."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import JsonValue

from evalsvc.spec.base import Frozen
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.errors import writing_to
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

FORMAT_VERSION = 1


class Manifest(Frozen):
    format_version: Literal[1] = 1
    settings: dict[str, JsonValue]
    stated: dict[str, JsonValue]
    """Those of the settings that the user gave."""
    finished: TrainingRun | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self._manifest = self.path / "training.json"
        self._state = self.path / "resume.state"

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:08d}.pt"

    def holds_a_run(self) -> bool:
        return self._state.exists() or any(self.path.glob("step-*.pt"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and keep other trainers out. A killed process leaves no lock behind."""
        nearest = next(path for path in (self.path, *self.path.parents) if path.exists())
        if not nearest.is_dir():
            raise BadInput(f"{nearest} is a file, not a folder. Give --out a folder.")
        lock = FileLock(self.path / ".lock")
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise BadInput(
                    f"Another process is training in {self.path}. Stop it, or use another --out."
                ) from None
        try:
            for partial in self.path.glob(".*.partial"):  # of a save that was killed
                partial.unlink()
            yield
        finally:
            lock.release()

    def read_manifest(self) -> Manifest | None:
        if not self._manifest.is_file():
            return None
        try:
            document = json.loads(self._manifest.read_bytes())
            self._check_version(document["format_version"], self._manifest)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            raise BadInput(
                f"{self._manifest} is not the record of an evalsvc run. Use another --out."
            ) from None
        return Manifest.checked(document, str(self._manifest))

    def write_manifest(self, manifest: Manifest) -> None:
        with writing_to(self.path), atomic_path(self._manifest) as partial:
            partial.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
        if manifest.finished:
            self._state.unlink(missing_ok=True)

    def read_state(self) -> dict[str, Any] | None:
        """On the CPU. Its `device` says where the tensors were when they were saved."""
        import torch

        if not self._state.exists():
            return None
        origin = {"device": "cpu"}

        def on_cpu(storage: Any, location: str) -> Any:
            if location != "cpu":
                origin["device"] = "cuda"
            return storage

        try:
            state: dict[str, Any] = torch.load(self._state, on_cpu, weights_only=True, mmap=True)
            self._check_version(state["format_version"], self._state)
        except (OSError, RuntimeError, pickle.UnpicklingError, KeyError, TypeError):
            raise BadInput(
                f"{self._state} is damaged. Delete it and add --resume to train again from step 0."
            ) from None
        return state | origin

    def write_state(self, state: dict[str, Any]) -> None:
        import torch
        from torch.utils.serialization import config

        # torch never checks its checksums, and they take most of the time of saving a replay.
        unsummed = config.patch("save.compute_crc32", False)  # type: ignore[attr-defined]
        with writing_to(self.path), atomic_path(self._state) as partial, partial.open("wb") as file:
            try:
                with unsummed:
                    torch.save({"format_version": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:  # torch hides a full disk behind its own complaint
                raise error.__context__ or error from None

    @staticmethod
    def _check_version(version: int, path: Path) -> None:
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{path} has format version {version}, and this evalsvc reads up to "
                f"{FORMAT_VERSION}. Upgrade evalsvc."
            )
