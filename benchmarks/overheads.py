"""Fixed costs: start-up, a repeated run, and a folder of checkpoints."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.agents import untrained_atari
from benchmarks.timing import EVALSVC, PONG, print_table, timed

BARE = ("--assume", "standard", "--gamma", 0.99, "--json")
CHECKPOINTS = 50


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


def many_checkpoints(folder: Path) -> Iterator[tuple[str, str]]:
    env = "ALE/SpaceInvaders-v5"
    (folder := folder / "run").mkdir()
    for count in (CHECKPOINTS // 10, CHECKPOINTS):
        for seed in range(count):
            untrained_atari(folder / f"{seed}.pt", env, "Nature", seed)
        store = ("--db", folder.parent / f"{count}.duckdb")
        timing = timed(*EVALSVC, "evaluate", folder, "--env", env, *BARE, *store)
        runs = [json.loads(line) for line in timing.output.splitlines()]
        rollouts = sum(run["runtime"]["phase_seconds"]["rollout"] for run in runs)
        yield (
            f"A folder of {count} checkpoints (Space Invaders, 30 episodes each)",
            f"{timing.seconds:.1f} s, {timing.seconds / rollouts - 1:.0%} above its rollouts; "
            f"{timing.peak_ram_bytes / 1e6:,.0f} MB",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (start_up, many_checkpoints):
            print_table(("Work", "Measured"), rows(Path(scratch)))
