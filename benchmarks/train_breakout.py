"""Training speed on Breakout against Stable-Baselines3, each as a whole process on the CPU.

Both use the Nature net, batch 32, one update every 4 steps and a warm-up of 1,000. evalsvc's time
includes its ten checkpoints, its resume saves and the store. Run it on a quiet machine:

    python -m benchmarks.train_breakout [--row sb3 --row dqn ...] [--steps N]
"""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.timing import EVALSVC, Timing, print_table, timed

ENV = "ALE/Breakout-v5"
PEERS = {"sb3": 1, "sb3-8-envs": 8}
OURS = [
    f"{algo}{precision}"
    for algo in ("dqn", "dueling-double", "rainbow")
    for precision in ("", ":fp32")
]
"""With no precision, a row uses the default: bf16 where the CPU has it."""


def run_row(row: str, steps: int) -> Timing:
    task = ("--env", ENV, "--steps", steps)
    if row in PEERS:
        return timed(sys.executable, "-m", "benchmarks.train_sb3", *task, "--envs", PEERS[row])
    algo, _, precision = row.partition(":")
    with tempfile.TemporaryDirectory() as folder:
        places = ("--out", Path(folder, "run"), "--db", Path(folder, "new.duckdb"))
        arithmetic = ("--device", "cpu", "--set", f"precision={precision or 'auto'}")
        return timed(*EVALSVC, "train", *task, "--algo", algo, *arithmetic, *places, "--json")


def measure(rows: Sequence[str], steps: int) -> Iterator[list[object]]:
    best_peer = 0.0
    for row in sorted(rows, key=lambda row: row not in PEERS):
        timing = run_row(row, steps)
        run = json.loads(timing.output)
        rate = run["steps"] / timing.seconds
        if row in PEERS:
            best_peer = max(best_peer, rate)
        yield [
            row.partition(":")[0],
            run["precision"],
            f"{run['parameters']:,}",
            f"{run['updates']:,}",
            f"{timing.seconds:.1f}",
            f"{rate:.0f}",
            f"{rate / best_peer:.2f}x" if best_peer and row not in PEERS else "",
            f"{timing.peak_ram_bytes / 1e6:,.0f}",
        ]


@click.command(help=__doc__)
@click.option("--row", "rows", multiple=True, type=click.Choice([*PEERS, *OURS]))
@click.option("--steps", default=20_000, show_default=True)
def main(rows: tuple[str, ...], steps: int) -> None:
    header = ["Trainer", "Precision", "Parameters", "Updates", "Seconds", "Steps/s"]
    print_table([*header, "Against SB3's best", "Peak MB"], measure(rows or [*PEERS, *OURS], steps))


if __name__ == "__main__":
    main()
