"""Fixed costs: start-up, and a repeated run."""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import EVALSVC, PONG, print_table, timed

BARE = ("--assume", "standard", "--gamma", 0.99, "--json")


def median_seconds(*command: object) -> str:
    return f"{statistics.median(timed(*command).seconds for _ in range(5)):.2f} s"


def start_up(folder: Path) -> Iterator[tuple[str, str]]:
    db = folder / "again.duckdb"
    evaluate = (*EVALSVC, "evaluate", PONG, "--env", "ALE/Pong-v5", *BARE, "--db", db)
    timed(*evaluate)
    yield "The same `evaluate` again (Pong, 30 episodes)", median_seconds(*evaluate)
    options = f"env='ALE/Pong-v5', assume='standard', gamma=0.99, db={str(db)!r}"
    script = f"import evalsvc; evalsvc.evaluate({str(PONG)!r}, {options})"
    yield "The same from a Python script", median_seconds(sys.executable, "-c", script)
    yield "`sql`", median_seconds(*EVALSVC, "sql", "SELECT avg(value) FROM states", "--db", db)
    yield "`--help`", median_seconds(*EVALSVC, "--help")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("Work", "Measured"), start_up(Path(scratch)))
