"""The store: a DuckDB file, and beside it kept models, the cache and results that wait."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import Arrays
from evalsvc.store import cache, database, lookup, pending
from evalsvc.store.database import Connection
from evalsvc.store.errors import StoreLocked, writing_to
from evalsvc.store.evidence import Evidence, Record
from evalsvc.store.query import Result, fetch
from evalsvc.store.reader import Reader
from evalsvc.store.schema.sql import with_every_column
from evalsvc.store.states import FROM_FILE, fetch_states, parquet_name, write_states
from evalsvc.system.errors import BadInput, MachineError
from evalsvc.system.files import atomic_path, file_sha256


@dataclass(frozen=True, slots=True)
class Receipt[RecordT: Record]:
    record: RecordT
    """As it was stored: a run now has its `states_sha256`."""
    evidence_file: Path
    states_file: Path | None
    taken_in: bool
    """False if the file was locked, so that the result waits for the next command."""


class Store(Reader):
    """Making one touches no file. Each method holds the file only while it runs, and any
    number of threads and processes may call them at once."""

    def __init__(self, db: Path, evidence: Path | None = None) -> None:
        super().__init__(db)
        self.evidence = Path(evidence).expanduser() if evidence else self.db.parent
        self._checked = False

    def check(self) -> None:
        """Refuse now, and creating nothing, a place where a result could not be saved later."""
        if self._checked:
            return
        cache.limit_bytes()
        with writing_to(self.db):
            if self.db.exists() and not self.db.is_file():
                raise BadInput(f"{self.db} is not a file. Use --db {self.db / 'evalsvc.duckdb'}.")
            # A byte that is not UTF-8 becomes a ? too.
            if "?" in (name := str(self.db.resolve()).encode(errors="replace").decode()):
                raise BadInput(f"DuckDB cannot write {name}. Give --db a UTF-8 path with no ?.")
            for folder in (self.files, self.evidence):
                nearest = next(path for path in (folder, *folder.parents) if path.exists())
                if not nearest.is_dir():
                    raise BadInput(f"{nearest} is a file, not a folder. Check --db and --evidence.")
                if not os.access(nearest, os.W_OK | os.X_OK):
                    raise MachineError(
                        f"Cannot write in {nearest.resolve()}: it is read-only to this user. "
                        "Name another place with --db and --evidence."
                    )
            if database.exists(self.db):
                with suppress(StoreLocked), database.reading(self.db):
                    pass
        self._checked = True

    def commit[RecordT: Record](
        self, record: RecordT, states: Iterable[AnalysedEpisode] = ()
    ) -> Receipt[RecordT]:
        """Save a result and its evidence files. It is in the store whole, or not at all."""
        with self.draft() as folder:
            if isinstance(record, Run):
                self.add_states(folder, record.run_id, states)
            return self.finish(folder, record)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """`commit` in steps, for a run whose figures are known only once its states have passed."""
        self.check()
        with ExitStack() as stack:
            with writing_to(self.files):
                folder = stack.enter_context(pending.staging(self.files))
            yield folder

    def add_states(self, folder: Path, run_id: str, states: Iterable[AnalysedEpisode]) -> None:
        with writing_to(self.files):
            write_states(run_id, states, folder / pending.STATES)

    def finish[RecordT: Record](self, folder: Path, record: RecordT) -> Receipt[RecordT]:
        with writing_to(self.files):
            settled: dict[str, Any] = {"created_at": record.created_at.astimezone(UTC)}
            if isinstance(record, Run):
                file = folder / pending.STATES
                settled["states_sha256"] = file_sha256(file) if file.exists() else None
            record = cast(RecordT, record.model_copy(update=settled))
            evidence = Evidence.of(record)
            evidence_file = self.submit(folder, evidence)
        cache.trim(self.files, cache.limit_bytes())
        try:
            taken_in = self.take_in(database.WRITE_PATIENCE_SECONDS)
        except MachineError as error:
            raise MachineError(f"{error} The result is safe in {evidence_file}.") from error
        states_file = evidence_file.with_suffix(".parquet") if evidence.states_sha256 else None
        return Receipt(record, evidence_file, states_file, taken_in)

    def submit(self, folder: Path, evidence: Evidence, *, durable: bool = True) -> Path:
        """Write the evidence files from a staging folder, and leave it to be taken in."""
        evidence_file = self.evidence / f"{evidence.id}.json"
        from_store = os.path.relpath(evidence_file.resolve(), self.db.resolve().parent)
        pending.describe(folder, evidence, from_store)
        with writing_to(self.evidence):
            pending.write_evidence(folder, evidence_file, durable=durable)
        pending.publish(folder, self.files)
        return evidence_file

    def keep_model(self, onnx: bytes) -> Path:
        self.check()
        path = self.model_path(hashlib.sha256(onnx).hexdigest())
        with writing_to(path.parent):
            if path.is_file() and path.read_bytes() == onnx:
                path.touch()
            else:
                with atomic_path(path) as partial:
                    partial.write_bytes(onnx)
        return path

    def model_path(self, sha256: str) -> Path:
        return self.files / "models" / f"{Path(sha256).name}.onnx"

    def cache_folder(self, key: str) -> Path:
        """A folder for what can be made again, marked as just used."""
        self.check()
        folder = self.files / "cache" / key
        with writing_to(folder.parent):
            folder.mkdir(parents=True, exist_ok=True)
            os.utime(folder)
        return folder

    def find(self, ref: str, kind: str | None = None) -> lookup.Found:
        """The record whose id is or starts with `ref`, or the `latest`; stored or waiting."""
        return lookup.find(self, ref, kind)

    def run(self, ref: str) -> Run:
        record = self.find(ref, "evaluation").evidence.record
        assert isinstance(record, Run)
        return record

    def states(self, run_id: str, episode: int | None = None) -> Arrays:
        """A run's rows of `states` in playing order. Lists become axes and nulls NaN, and
        the columns that this kind of agent lacks are left out."""
        which = "" if episode is None else f"WHERE episode = {episode:d}"
        with self.states_of(run_id) as (connection, source, names):
            return fetch_states(connection, f"{source} {which}", names)

    def query_states(
        self, run_id: str, sql: str, parameters: Mapping[str, Any] | None = None
    ) -> Result:
        """Our own SELECT over `run_states`, which is one run's rows even while it waits."""
        with self.states_of(run_id) as (connection, source, names):
            whole = f"WITH run_states AS NOT MATERIALIZED (FROM {source}) FROM ({sql})"
            return fetch(connection, whole, {**(parameters or {}), **names})

    @contextmanager
    def states_of(self, run_id: str) -> Iterator[tuple[Connection, str, dict[str, str]]]:
        """A connection, what to put after FROM for this run's states, and its parameters."""
        found = self.find(run_id, "evaluation")
        if found.waiting_states:
            # A copy, because another process may take the result in at any moment.
            with TemporaryDirectory() as folder, database.scratch() as connection:
                try:
                    copy = shutil.copyfile(found.waiting_states, Path(folder, pending.STATES))
                except FileNotFoundError:
                    pass
                else:
                    yield connection, with_every_column(FROM_FILE), {"file": parquet_name(copy)}
                    return
        with self.reading(quiet=True) as connection:
            yield connection, "(FROM states WHERE run_id = $run)", {"run": found.evidence.id}
