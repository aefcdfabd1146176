"""Read-only SQL on the store."""

import threading
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from evalsvc.store import formats
from evalsvc.store.query import MAX_QUERY_CHARACTERS as MAX_QUERY_CHARACTERS
from evalsvc.store.query import Stream, select
from evalsvc.store.reader import Reader

Format = Literal["table", "json", "csv"]
_WRITERS = {"table": formats.write_table, "json": formats.write_json, "csv": formats.write_csv}


class QueryRows(NamedTuple):
    columns: list[str]
    rows: list[list[Any]]
    """As JSON values."""
    truncated: bool


def write_query(sql: str, db: Path, out: TextIO, format_: Format = "table") -> None:
    """Stream the whole result of one SELECT."""
    with Reader(db).reading() as connection, select(connection, sql) as stream:
        _WRITERS[format_](stream, out)


def write_rows(
    columns: Sequence[str], rows: Iterable[tuple[Any, ...]], out: TextIO, format_: Format = "table"
) -> None:
    _WRITERS[format_](Stream(list(columns), iter([list(rows)])), out)


def limited_query(
    sql: str, db: Path, *, seconds: float, memory_bytes: int, max_rows: int
) -> QueryRows:
    """For other people's SQL. Call it in a process of its own with hard limits as well:
    DuckDB counts only part of its memory, and heeds an interrupt only between steps."""
    limits = {"memory_limit": f"{memory_bytes}B", "threads": 1, "max_temp_directory_size": "0B"}
    with Reader(db).reading(quiet=True, **limits) as connection:
        timer = threading.Timer(seconds, connection.interrupt)
        timer.start()
        try:
            with select(connection, sql) as stream:
                rows = list(islice(chain.from_iterable(stream.batches), max_rows + 1))
        finally:
            timer.cancel()
    return QueryRows(stream.columns, formats.jsonable(rows[:max_rows]), len(rows) > max_rows)
