"""Adding and querying one run, in an empty store and in one with 50 million states.

Run as `python -m benchmarks.store_scale [RUNS]`. It needs about 5 GB in the temporary folder.
A run is 30 episodes of 2,500 states with 6 actions. Its values are random, which compresses worst.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.timing import EVALSVC, print_table
from evalsvc.api.runs import delete_runs, import_evidence
from evalsvc.store import database
from evalsvc.store.evidence import Evidence
from evalsvc.store.store import Store
from tests.store import samples

SHAPE = (30, 2500, 6)
REPEATS = 5
ONE_RUN = (
    "SELECT episode, avg(q[action + 1] - mc_return) FROM states WHERE run_id = '{}' GROUP BY 1"
)


def fill(store: Store, runs: int) -> None:
    """One real commit; the other runs get copies of its states, which is quicker."""
    store.commit(samples.run(0, *SHAPE), samples.episodes(*SHAPE))
    for number in range(1, runs):
        evidence = Evidence.of(samples.run(number, *SHAPE))
        (store.evidence / f"{evidence.id}.json").write_text(evidence.text())
    import_evidence([store.evidence], store.db)
    with database.writing(store.db) as connection:
        connection.execute("CREATE TEMP TABLE one AS FROM state_rows WHERE record_number = 1")
        copy = "INSERT INTO state_rows SELECT ?, * EXCLUDE (record_number) FROM one"
        for first in range(2, runs + 1, 20):
            connection.begin()
            connection.executemany(copy, [[n] for n in range(first, min(first + 20, runs + 1))])
            connection.commit()


def measure(full: Store, runs: int) -> None:
    episodes = list(samples.episodes(*SHAPE))
    [(states,)] = full.query("SELECT count(*) FROM states").rows
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)

    def timed(task: str, where: str, call: Callable[[], object]) -> None:
        started = time.perf_counter()
        call()
        seconds[task, where].append(time.perf_counter() - started)

    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory(dir=full.evidence) as folder:
            for where, db in (("empty", Path(folder, "empty.duckdb")), ("full", full.db)):
                store, run = Store(db, Path(folder)), samples.run(runs, *SHAPE)
                query = ONE_RUN.format(run.run_id)
                command = [*EVALSVC, "sql", query, "--db", db]
                timed("add a run", where, partial(store.commit, run, episodes))
                timed("query its states", where, partial(store.query, query))
                timed("fetch an episode", where, partial(store.states, run.run_id, 7))
                timed(
                    "evalsvc sql, whole process", where, partial(subprocess.check_output, command)
                )
                timed("delete it", where, partial(delete_runs, [run.run_id], db))
    median = {key: f"{statistics.median(times):.3f}" for key, times in seconds.items()}
    print_table(
        (f"Median s of {REPEATS}", "Empty store", f"With {states:,} states"),
        (
            (task, median[task, "empty"], median[task, "full"])
            for task, where in median
            if where == "empty"
        ),
    )


def main(runs: int = 667) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(store := Store(Path(folder, "evalsvc.duckdb")), runs)
        measure(store, runs)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
