"""The store's SQL, and the way from each older version to this one."""

import json
from collections.abc import Iterator, Sequence

from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.schema.columns import Column, Document
from evalsvc.store.schema.states import FILE_COLUMNS, STATE_COLUMNS
from evalsvc.store.schema.tables import RUN_CHECKPOINTS, TABLES
from evalsvc.store.schema.upgrade import upgraded

# Rows arrive in this number's order, so a query for one run skips the blocks of all others.
_NUMBER = Column("record_number", "BIGINT", "The order in which this store took records in")
RECORD_COLUMNS = (
    _NUMBER,
    Column("record_id", "VARCHAR", "The run_id or verdict_id"),
    Column("kind", "VARCHAR", "evaluation, training or gate"),
    Column("created_at", "TIMESTAMP", "When it was recorded, in UTC"),
    Column("digest", "VARCHAR", "SHA-256 of the record's content"),
    Column("evidence_file", "VARCHAR", "Where it was written, from the store's folder"),
    Column("document", "VARCHAR", "The whole record: the evidence file's JSON"),
)
_VERSION = Column("schema_version", "BIGINT", "A store newer than the program is refused")
_SOURCES = {
    "records": ("Every result, whole; other tables are made from it", RECORD_COLUMNS),
    "state_rows": ("The rows behind the view states", (_NUMBER, *STATE_COLUMNS)),
}
# In format 1 only its verdict shows that a baseline's run was played by the gate.
_MARK_BASELINES_OF_FORMAT_1 = """
    UPDATE runs SET stopped_early = true WHERE run_id IN (
        SELECT document ->> '$.baseline.run_id' FROM records
        WHERE kind = 'gate' AND (document ->> 'format_version') = '1'
          AND (document ->> '$.baseline.latency_p50_ms') IS NOT NULL)"""


def create_sql() -> str:
    statements = [
        *table_sql("store_info", "What this file is", [_VERSION]),
        f"INSERT INTO store_info VALUES ({database.SCHEMA_VERSION})",
        *(line for name, table in _SOURCES.items() for line in table_sql(name, *table)),
        *_derived(),
    ]
    return ";\n".join(statements) + ";\n"


def bring_up_to_date(connection: Connection, version: int) -> None:
    """Create or migrate, inside the caller's transaction.

    The source tables gain the columns that they lack, and all others are made again from them.
    """
    if version == 0:
        connection.execute(create_sql())
    elif version < database.SCHEMA_VERSION:
        for name, (comment, columns) in _SOURCES.items():
            for column in columns:
                connection.execute(
                    f'ALTER TABLE {name} ADD IF NOT EXISTS "{column.name}" {column.type}'
                )
            connection.execute(";".join(_comments("TABLE", name, comment, columns)))
        for table in TABLES:
            connection.execute(f"DROP TABLE IF EXISTS {table.name}")
        connection.execute(";".join(_derived()))
        documents = connection.execute("SELECT document FROM records ORDER BY record_number")
        insert_derived(connection, [json.loads(text) for (text,) in documents.fetchall()])
        connection.execute("UPDATE store_info SET schema_version = ?", [database.SCHEMA_VERSION])


def insert_derived(connection: Connection, documents: Sequence[Document]) -> None:
    documents = [upgraded(document) for document in documents]
    for table in TABLES:
        own = (document for document in documents if document["kind"] == table.kind)
        rows = [row for document in own for row in table.rows(document)]
        insert_rows(connection, table.name, table.columns, rows)
    if any(document["format_version"] == 1 for document in documents):
        connection.execute(_MARK_BASELINES_OF_FORMAT_1)


def with_every_column(states_file: str) -> str:
    """What to put after FROM, so that columns which an older file lacks are null."""
    nulls = ", ".join(f'NULL::{column.type} AS "{column.name}"' for column in FILE_COLUMNS)
    return f"(FROM {states_file} UNION ALL BY NAME SELECT {nulls} WHERE false)"


def insert_rows(
    connection: Connection, table: str, columns: Sequence[Column], rows: list[Document]
) -> None:
    """As one JSON parameter, which is a thousand times faster than `executemany`."""
    if rows:
        shape = json.dumps([{column.name: column.type for column in columns}])
        connection.execute(
            f"INSERT INTO {table} BY NAME SELECT row.* FROM unnest(from_json(?, ?)) AS rows(row)",
            [json.dumps(rows), shape],
        )


def _derived() -> Iterator[str]:
    for table in TABLES:
        yield from table_sql(table.name, table.comment, table.columns)
    yield from _view(
        "checkpoints",
        "Each evaluated checkpoint file, as its latest run read it",
        RUN_CHECKPOINTS.fields,
        "run_checkpoints\nJOIN (SELECT run_id, created_at FROM runs) USING (run_id)\n"
        "QUALIFY row_number() OVER (PARTITION BY checkpoint_id ORDER BY created_at DESC) = 1",
    )
    yield from _view(
        "states",
        "One state of an episode, and what the agent made of it",
        FILE_COLUMNS,
        "state_rows\n"
        "JOIN (SELECT record_number, record_id AS run_id FROM records) USING (record_number)",
    )


def table_sql(name: str, comment: str, columns: Sequence[Column]) -> Iterator[str]:
    definitions = ",\n".join(f'  "{column.name}" {column.type}' for column in columns)
    yield f"\nCREATE TABLE {name} (\n{definitions}\n)"
    yield from _comments("TABLE", name, comment, columns)


def _view(name: str, comment: str, columns: Sequence[Column], source: str) -> Iterator[str]:
    names = ",\n".join(f'  "{column.name}"' for column in columns)
    yield f"\nCREATE OR REPLACE VIEW {name} AS SELECT\n{names}\nFROM {source}"
    yield from _comments("VIEW", name, comment, columns)


def _comments(kind: str, name: str, comment: str, columns: Sequence[Column]) -> Iterator[str]:
    yield f"COMMENT ON {kind} {name} IS {_literal(comment)}"
    for column in columns:
        yield f'COMMENT ON COLUMN {name}."{column.name}" IS {_literal(column.comment)}'


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
