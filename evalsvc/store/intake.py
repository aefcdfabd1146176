"""The only code that writes to the DuckDB file. Each write is one transaction."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC
from pathlib import Path

from filelock import FileLock, Timeout

from evalsvc.store import database, pending, schema
from evalsvc.store.database import Connection
from evalsvc.store.errors import StoreLocked, writing_to
from evalsvc.store.states import insert_states
from evalsvc.store.tables import TABLES

QUEUE_SECONDS = 60.0
_BATCH = 500


def take_in(db: Path, files: Path, patience: float) -> None:
    """Move every waiting result into the store. One that it holds already is only dropped."""
    with _turn(db, files, patience) as patience_left:
        _take_in(db, files, patience_left)


def delete(db: Path, files: Path, record_ids: Sequence[str], patience: float) -> None:
    with _turn(db, files, patience) as patience_left:
        _take_in(db, files, patience_left)
        with _transaction(db, files, patience_left) as connection:
            doomed = "SELECT record_number FROM records WHERE record_id IN ?"
            for (number,) in connection.execute(doomed, [record_ids]).fetchall():
                connection.execute("DELETE FROM state_rows WHERE record_number = ?", [number])
            owners = {table.name: table.owner.name for table in TABLES} | {"records": "record_id"}
            for table, owner in owners.items():
                connection.execute(f"DELETE FROM {table} WHERE {owner} IN ?", [record_ids])


def migrate(db: Path, files: Path, patience: float) -> None:
    with _turn(db, files, patience) as patience_left, _transaction(db, files, patience_left):
        pass


@contextmanager
def _turn(db: Path, files: Path, patience: float) -> Iterator[float]:
    """Queue behind our own writers, who are never long. Gives the patience left for others."""
    deadline = time.monotonic() + patience
    with writing_to(db):
        lock = FileLock(files / "write.lock")
        try:
            lock.acquire(timeout=QUEUE_SECONDS if patience else 0)
        except Timeout:
            raise StoreLocked(f"Another evalsvc is still writing to {db}.") from None
        try:
            yield deadline - time.monotonic()
        finally:
            lock.release()


def _take_in(db: Path, files: Path, patience: float) -> None:
    folders = list(files.glob("pending/*"))
    if not folders:
        return
    taken = []
    with _transaction(db, files, patience) as connection:
        for start in range(0, len(folders), _BATCH):
            read = (pending.read_checked(folder, files) for folder in folders[start:][:_BATCH])
            batch = [waiting for waiting in read if waiting]
            _insert(connection, batch)
            taken += [waiting.folder for waiting in batch]
    for folder in taken:
        pending.discard(folder, files)


@contextmanager
def _transaction(db: Path, files: Path, patience: float) -> Iterator[Connection]:
    with ExitStack() as stack:
        exists = database.exists(db)
        file = db if exists else stack.enter_context(_made_aside(db.resolve(), files))
        connection = stack.enter_context(database.writing(file, patience))
        version = database.schema_version(connection, db) if exists else 0
        connection.begin()
        schema.bring_up_to_date(connection, version)
        yield connection
        connection.commit()
        connection.execute("CHECKPOINT")  # Closing would do it too, but hide a failure.


@contextmanager
def _made_aside(db: Path, files: Path) -> Iterator[Path]:
    """A file that is cut short while DuckDB creates it would never open."""
    with pending.staging(files) as folder:
        yield folder / "new.duckdb"
        db.with_name(f"{db.name}.wal").unlink(missing_ok=True)  # Left by a deleted store.
        (folder / "new.duckdb").replace(db)


def _insert(connection: Connection, batch: list[pending.Waiting]) -> None:
    by_id = {waiting.evidence.id: waiting for waiting in batch}
    known = connection.execute("SELECT record_id FROM records WHERE record_id IN ?", [[*by_id]])
    for (held,) in known.fetchall():
        del by_id[held]
    fresh = sorted(by_id.values(), key=lambda waiting: waiting.evidence.record.created_at)
    [(last,)] = connection.execute("SELECT max(record_number) FROM records").fetchall()
    rows = []
    for number, waiting in enumerate(fresh, (last or 0) + 1):
        evidence = waiting.evidence
        rows.append(
            {
                "record_number": number,
                "record_id": evidence.id,
                "kind": evidence.record.kind,
                "created_at": evidence.record.created_at.astimezone(UTC).isoformat(),
                "digest": evidence.digest,
                "evidence_file": waiting.evidence_file,
                "document": json.dumps(evidence.document, separators=(",", ":")),
            }
        )
        if waiting.states_file:
            insert_states(connection, number, waiting.states_file)
    schema.insert_rows(connection, "records", schema.RECORD_COLUMNS, rows)
    schema.insert_derived(connection, [waiting.evidence.document for waiting in fresh])
