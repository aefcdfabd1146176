"""The store as other programs see it."""

import subprocess
import sys
from contextlib import contextmanager

import duckdb

_HOLD = """
import duckdb, sys
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "True")
print("held", flush=True)
sys.stdin.read()
"""


def stock(db, sql, *parameters):
    with duckdb.connect(db, read_only=True) as connection:
        return connection.execute(sql, parameters).fetchall()


@contextmanager
def held(db, read_only=True):
    """Someone's DuckDB shell, open in another process."""
    command = [sys.executable, "-c", _HOLD, str(db), str(read_only)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"held\n"
        yield process


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def whole_runs(db):
    """The number of runs, once every table is seen to agree on each of them."""
    counts = [
        set(stock(db, query))
        for query in (
            "SELECT run_id, episodes, steps FROM runs",
            "SELECT run_id, count(*), sum(steps) FROM episodes GROUP BY ALL",
            "SELECT run_id, count(DISTINCT episode), count(*) FROM states GROUP BY ALL",
        )
    ]
    assert counts[0] == counts[1] == counts[2]
    [(records, runs, rows, steps)] = stock(
        db,
        "SELECT (SELECT count(*) FROM records WHERE kind = 'evaluation'), count(*), "
        "(SELECT count(*) FROM state_rows), coalesce(sum(steps), 0) FROM runs",
    )
    assert records == runs == len(counts[0])
    assert rows == steps
    return runs
