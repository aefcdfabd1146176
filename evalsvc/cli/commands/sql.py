"""`evalsvc sql`."""

import sys
from pathlib import Path
from typing import Literal

import click

from evalsvc.cli.options import db_option
from evalsvc.system.errors import BadInput

json_option = click.option("--json", "as_json", is_flag=True, help="Print an array of objects.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print CSV with a header.")


def output_format(as_json: bool, as_csv: bool) -> Literal["table", "json", "csv"]:
    if as_json and as_csv:
        raise BadInput("Give --json or --csv, not both.")
    return "json" if as_json else "csv" if as_csv else "table"


@click.command()
@click.argument("query")
@db_option
@json_option
@csv_option
def sql(query: str, db: Path, as_json: bool, as_csv: bool) -> None:
    """Query the store with one SELECT in DuckDB's SQL.

    Start with "SHOW TABLES" or "DESCRIBE runs". With - as QUERY, it is read from standard input.
    """
    from evalsvc.api.sql import MAX_QUERY_CHARACTERS, write_query

    format_ = output_format(as_json, as_csv)
    if query == "-":
        # A character is at most four bytes, so whatever this cuts is refused as too long.
        content = sys.stdin.buffer.read(4 * MAX_QUERY_CHARACTERS + 4)
        query = content.decode("utf-8-sig", errors="surrogateescape")
    write_query(query, db, sys.stdout, format_)
