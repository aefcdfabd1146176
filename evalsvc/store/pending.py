"""Finished results on their way into the store. Each is a folder that appears in one rename."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from evalsvc.store.evidence import Evidence, checked_states_file
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

log = logging.getLogger("evalsvc")

RECORD = "record.json"
STATES = "record.parquet"
_EVIDENCE_FILE = "evidence-file"


@dataclass(frozen=True, slots=True)
class Waiting:
    folder: Path
    evidence: Evidence
    evidence_file: str
    """From the store's folder, so that it holds wherever that folder is mounted."""

    @property
    def states_file(self) -> Path | None:
        return self.folder / STATES if self.evidence.states_sha256 else None


@contextmanager
def staging(files: Path) -> Iterator[Path]:
    """A private folder to build a result in, which goes away unless it was published."""
    folder = files / "staging" / os.urandom(8).hex()
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def describe(folder: Path, evidence: Evidence, evidence_file: str) -> None:
    (folder / RECORD).write_text(evidence.text(), encoding="utf-8")
    (folder / _EVIDENCE_FILE).write_bytes(os.fsencode(evidence_file))


def write_evidence(folder: Path, evidence_file: Path, *, durable: bool) -> None:
    """The JSON goes last, so that whoever sees it finds its Parquet file too."""
    for name, target in ((STATES, evidence_file.with_suffix(".parquet")), (RECORD, evidence_file)):
        if (folder / name).exists():
            with atomic_path(target, durable=durable) as partial:
                shutil.copyfile(folder / name, partial)


def publish(folder: Path, files: Path) -> Path:
    published = files / "pending" / folder.name
    published.parent.mkdir(exist_ok=True)
    return folder.rename(published)


def discard(folder: Path, files: Path) -> None:
    """In one rename, so that a crash leaves no half of a result in `pending`."""
    with staging(files) as bin_:
        folder.rename(bin_ / folder.name)


def read(folder: Path) -> Waiting:
    evidence = Evidence.load(folder / RECORD)
    return Waiting(folder, evidence, os.fsdecode((folder / _EVIDENCE_FILE).read_bytes()))


def read_checked(folder: Path, files: Path) -> Waiting | None:
    """None for a result that cannot be taken in, which is moved out of the others' way."""
    try:
        waiting = read(folder)
        checked_states_file(folder / RECORD, waiting.evidence.record)
    except (BadInput, FileNotFoundError) as error:
        (files / "set-aside").mkdir(exist_ok=True)
        place = folder.rename(files / "set-aside" / folder.name)
        log.warning("A waiting result was moved to %s: %s", place, error)
        return None
    return waiting
