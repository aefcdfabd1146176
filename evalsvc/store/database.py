"""Opening the DuckDB file. One writer keeps everyone out and any reader keeps writers out,
so every use is a short `with` block."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from evalsvc.store.errors import StoreLocked
from evalsvc.system.errors import BadInput, MachineError, NotFound

Connection = duckdb.DuckDBPyConnection

SCHEMA_VERSION = 2
WRITE_PATIENCE_SECONDS = 3.0
THIS_PROCESS = "another connection of this process"

_NO_EXTENSIONS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# All readers share one configuration, because DuckDB allows only one a file in a process.
_READER = _NO_EXTENSIONS | {
    "enable_external_access": False,
    "python_enable_replacements": False,
    "lock_configuration": True,
}
# Memory stays flat however many states pass through.
_STREAMING = _NO_EXTENSIONS | {
    "threads": 1,
    "read_ahead_depth": 0,
    "enable_external_file_cache": False,
    "write_buffer_row_group_count": 1,
}
_WRITER = _STREAMING | {
    "storage_compatibility_version": "v1.4.0",
    # Commit straight into the file: writing the log first would double the work.
    "checkpoint_threshold": "1B",
    "auto_checkpoint_skip_wal_threshold": 0,
}


def exists(db: Path) -> bool:
    """An empty file, as `mktemp` leaves, is a store that is still to be made."""
    return db.is_file() and db.stat().st_size > 0


def scratch() -> Connection:
    """An in-memory database, for reading and writing Parquet files."""
    return duckdb.connect(config=_STREAMING | {"temp_directory": ""})


@contextmanager
def reading(db: Path, **limits: Any) -> Iterator[Connection]:
    """A connection that cannot write, reach other files or load extensions."""
    if not exists(db):
        raise NotFound(
            f"There is no store at {db}. Run `evalsvc evaluate` first, or name one with --db."
        )
    with _connect(db, read_only=True, config=limits | _READER) as connection:
        try:
            schema_version(connection, db)
            yield connection
        except duckdb.IOException as error:
            raise _cannot_open(db, error) from error


def writing(db: Path) -> Connection:
    return _connect(db, read_only=False, config=_WRITER)


def schema_version(connection: Connection, db: Path) -> int:
    """0 for a database with nothing in it. Refuses other people's databases and newer stores."""
    try:
        [(version,)] = connection.execute("SELECT max(schema_version) FROM store_info").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException):
        if connection.execute("SHOW ALL TABLES").fetchone():
            raise _not_a_store(db, "it holds other data") from None
        return 0
    if version > SCHEMA_VERSION:
        raise BadInput(
            f"{db} has schema version {version}, and this evalsvc reads up to {SCHEMA_VERSION}. "
            "It was left untouched. Upgrade evalsvc, or name another store with --db."
        )
    return int(version)


def _connect(db: Path, *, read_only: bool, config: dict[str, Any]) -> Connection:
    try:
        # An absolute path, because DuckDB gives names such as `md:x` other meanings.
        return duckdb.connect(db.resolve(), read_only=read_only, config=config)
    except duckdb.Error as error:
        if holder := _lock_holder(error):
            raise StoreLocked(f"{db} is held open by {holder}. Close it there.") from error
        raise _cannot_open(db, error) from error


def _lock_holder(error: duckdb.Error) -> str | None:
    message = str(error)
    if isinstance(error, duckdb.ConnectionException) or "file handle conflict" in message:
        return THIS_PROCESS
    if match := re.search(r"(?:is held|already open) in\s+(.*?\(PID \d+\))", message):
        return match[1]
    return "another program" if "Could not set lock" in message else None


def _cannot_open(db: Path, error: duckdb.Error) -> Exception:
    cause = str(error).splitlines()[0]
    if re.search("Permission denied|Read-only file system|No space left|quota|too large", cause):
        return MachineError(f"Cannot open {db}: {cause}. Check its permissions and free space.")
    return _not_a_store(db, cause)


def _not_a_store(db: Path, cause: str) -> BadInput:
    return BadInput(
        f"{db} is not an evalsvc store, or is damaged: {cause.rstrip('.!')}. It was left "
        "untouched. Name another file with --db; `evalsvc runs import` fills it from evidence."
    )
