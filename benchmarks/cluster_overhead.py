"""What `--cluster` costs: 200 Atari episodes on two local processes, and on two Dask workers.

Run as `python -m benchmarks.cluster_overhead [ROUNDS [EPISODES]]`. Each time is a whole process
with nothing cached. The scheduler and its workers share the same cores, and run only in their turn.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import EVALSVC, PONG, print_table, timed
from tests.service.processes import Cluster

MAX_STEPS = 600
PLAY = ("--env", "ALE/Pong-v5", "--assume", "standard", "--device", "cpu", "--json")


def evaluate(db: Path, count: int, *where: object) -> tuple[float, list[object]]:
    size = ("--episodes", count, "--max-steps", MAX_STEPS)
    timing = timed(*EVALSVC, "evaluate", PONG, *PLAY, *size, "--db", db, *where)
    return timing.seconds, json.loads(timing.output)["episodes"]


def one_round(folder: Path, count: int) -> tuple[float, float]:
    local, episodes = evaluate(folder / "local.duckdb", count, "--workers", 2)
    with Cluster(folder / "cluster") as cluster:
        cluster.wait_for_workers()
        spread, same = evaluate(folder / "cluster.duckdb", count, "--cluster", cluster.address)
    assert same == episodes
    return local, spread


def main(rounds: int = 3, count: int = 200) -> None:
    if not PONG.exists():
        print(f"Skipped: {PONG} is not there.")
        return
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            times.append(one_round(Path(folder), count))
    local, spread = map(sum, zip(*times, strict=True))
    rounds_and_total = [*enumerate(times, 1), ("All", (local, spread))]
    print_table(
        (f"Round of {count} Pong episodes, cut at {MAX_STEPS}", "Local s", "Cluster s", "Overhead"),
        [(name, f"{a:.1f}", f"{b:.1f}", f"{b / a - 1:.1%}") for name, (a, b) in rounds_and_total],
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
