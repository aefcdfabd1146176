"""Read-only SQL on the store."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from evalsvc.store import formats
from evalsvc.store.query import MAX_QUERY_CHARACTERS as MAX_QUERY_CHARACTERS
from evalsvc.store.query import Row, Stream, select
from evalsvc.store.reader import Reader
from evalsvc.system.errors import BadInput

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
    sql: str,
    db: Path,
    *,
    seconds: float,
    memory_bytes: int,
    max_rows: int,
    offset: int = 0,
    as_text: bool = False,
) -> QueryRows:
    """For other people's SQL. Call it in a process of its own with hard limits as well:
    DuckDB counts only part of its memory, and heeds an interrupt only between steps."""
    with _limited(sql, db, seconds, memory_bytes) as stream:
        rows = list(islice(chain.from_iterable(stream.batches), offset, offset + max_rows + 1))
    cell = formats.exact_text if as_text else formats.jsonable
    cells = [list(map(cell, row)) for row in rows[:max_rows]]
    return QueryRows(stream.columns, cells, len(rows) > max_rows)


def write_limited_csv(
    sql: str, db: Path, file: Path, *, seconds: float, memory_bytes: int, max_bytes: int
) -> None:
    """The whole result of other people's SQL; see `limited_query`."""

    def within_size(batches: Iterator[list[Row]]) -> Iterator[list[Row]]:
        for batch in batches:
            yield batch
            if out.tell() > max_bytes:
                raise BadInput(f"The file would be over {max_bytes >> 20} MiB. Select less.")

    with (
        file.open("w", encoding="utf-8", newline="") as out,
        _limited(sql, db, seconds, memory_bytes) as stream,
    ):
        formats.write_csv(Stream(stream.columns, within_size(stream.batches)), out)


@contextmanager
def _limited(sql: str, db: Path, seconds: float, memory_bytes: int) -> Iterator[Stream]:
    limits = {"memory_limit": f"{memory_bytes}B", "threads": 1, "max_temp_directory_size": "0B"}
    with Reader(db).reading(quiet=True, **limits) as connection:
        started, timer = time.monotonic(), threading.Timer(seconds, connection.interrupt)
        timer.start()
        try:
            with select(connection, sql) as stream:
                yield stream
        except BadInput:
            if time.monotonic() - started < seconds:
                raise
            raise BadInput(
                f"The query was stopped at the limit of {seconds:g} s. Narrow it with WHERE."
            ) from None
        finally:
            timer.cancel()
