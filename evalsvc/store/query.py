"""Read-only SQL from users."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import duckdb

from evalsvc.store.database import Connection
from evalsvc.system.errors import BadInput, MachineError

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_QUERY_CHARACTERS = 1_000_000
BATCH_ROWS = 2048
_UNDECODED = re.compile(r"[\ud800-\udfff]")
_PIVOT_START = re.compile(r"(?:\s|\(|--.*+)*+(?:pivot|select|from|with)\b", re.IGNORECASE)

Row = tuple[Any, ...]


class Result(NamedTuple):
    columns: list[str]
    rows: list[Row]


class Stream(NamedTuple):
    columns: list[str]
    batches: Iterator[list[Row]]


@contextmanager
def select(
    connection: Connection, sql: str, parameters: Mapping[str, Any] | None = None
) -> Iterator[Stream]:
    """Run one SELECT. Rows are made as they are asked for."""
    if len(sql) > MAX_QUERY_CHARACTERS:
        raise BadInput(f"The query is over {MAX_QUERY_CHARACTERS:,} characters. Shorten it.")
    if _UNDECODED.search(sql):
        raise BadInput("The query is not UTF-8 text. Save it as UTF-8.")
    try:
        statements = connection.extract_statements(sql)
        if len(statements) != 1 or not _only_reads(connection, statements[0]):
            raise BadInput(
                "Give one SELECT statement: SQL here only reads. To remove a run, use "
                "`evalsvc runs delete`."
            )
        # On a thread, because DuckDB can hold Ctrl-C back until its query ends.
        with ThreadPoolExecutor(1) as thread:
            try:
                result = thread.submit(connection.execute, statements[0], parameters).result()
                columns = [column[0] for column in result.description]
                batches = iter(lambda: thread.submit(result.fetchmany, BATCH_ROWS).result(), [])
                yield Stream(columns, batches)
            except KeyboardInterrupt:
                connection.interrupt()
                raise
    except duckdb.PermissionException:
        raise BadInput(
            "SQL here reads the store and no other file. To join other files, open the store "
            "with `duckdb -readonly`."
        ) from None
    except duckdb.InterruptException:
        raise BadInput("The query was stopped before it ended. Narrow it with WHERE.") from None
    except duckdb.OutOfMemoryException:
        raise MachineError("The query ran out of memory. Narrow it with WHERE.") from None
    except (duckdb.CatalogException, duckdb.BinderException) as error:
        raise BadInput(f"{error}\n`SHOW TABLES` and `DESCRIBE runs` list the names.") from None
    except duckdb.IOException:
        raise  # The file is at fault, not the query.
    except (duckdb.Error, OverflowError) as error:
        raise BadInput(f"The query failed. {error}") from None


def fetch(connection: Connection, sql: str, parameters: Mapping[str, Any] | None) -> Result:
    with select(connection, sql, parameters) as stream:
        return Result(stream.columns, [row for batch in stream.batches for row in batch])


def fetch_frame(
    connection: Connection, sql: str, parameters: Mapping[str, Any] | None
) -> "DataFrame":
    with select(connection, sql, parameters):
        return connection.df()


def _only_reads(connection: Connection, statement: duckdb.Statement) -> bool:
    """A read-only connection is not enough: it may still COPY into the store's spill folder,
    and a SELECT can hold a COPY in its WITH clause."""
    if "copy" in statement.query.lower():
        [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [statement.query]).fetchall()
        return tree.startswith('{"error":false') and '"type":"COPY_QUERY_NODE"' not in tree
    if statement.type == duckdb.StatementType.MULTI:  # What DuckDB makes of a PIVOT.
        return _PIVOT_START.match(statement.query) is not None
    return bool(statement.type == duckdb.StatementType.SELECT)
