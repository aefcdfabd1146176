"""The only code that writes to the DuckDB file. Each write is one transaction."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC
from pathlib import Path

from evalsvc.store import database, pending
from evalsvc.store.database import Connection
from evalsvc.store.schema import sql as schema
from evalsvc.store.schema.tables import TABLES
from evalsvc.store.sharing import write_in_turn
from evalsvc.store.states import insert_states

_BATCH = 500


def take_in(db: Path, files: Path, patience: float) -> None:
    """Move every waiting result into the store. One that it holds already is only dropped."""
    write_in_turn(db, files, patience, lambda: _take_in(db, files))


def delete(db: Path, files: Path, record_ids: Sequence[str]) -> None:
    def write() -> None:
        _take_in(db, files)
        with _transaction(db, files) as connection:
            doomed = "SELECT record_number FROM records WHERE record_id IN ?"
            for (number,) in connection.execute(doomed, [record_ids]).fetchall():
                connection.execute("DELETE FROM state_rows WHERE record_number = ?", [number])
            owners = {table.name: table.owner.name for table in TABLES} | {"records": "record_id"}
            for table, owner in owners.items():
                connection.execute(f"DELETE FROM {table} WHERE {owner} IN ?", [record_ids])

    write_in_turn(db, files, database.WRITE_PATIENCE_SECONDS, write)


def migrate(db: Path, files: Path) -> None:
    def write() -> None:
        with _transaction(db, files):
            pass

    write_in_turn(db, files, database.WRITE_PATIENCE_SECONDS, write)


def _take_in(db: Path, files: Path) -> None:
    folders = list(files.glob("pending/*"))
    if not folders:
        return
    taken = []
    with _transaction(db, files) as connection:
        for start in range(0, len(folders), _BATCH):
            read = (pending.read_checked(folder, files) for folder in folders[start:][:_BATCH])
            batch = [waiting for waiting in read if waiting]
            _insert(connection, batch)
            taken += [waiting.folder for waiting in batch]
    for folder in taken:
        pending.discard(folder, files)


@contextmanager
def _transaction(db: Path, files: Path) -> Iterator[Connection]:
    """On a store that is first created, or brought to this version."""
    with ExitStack() as stack:
        exists = database.exists(db)
        file = db if exists else stack.enter_context(_made_aside(db.resolve(), files))
        connection = stack.enter_context(database.writing(file))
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
