"""Training speed on Breakout against Stable-Baselines3, side by side on one device.

Both use the Nature net, batch 32, one update every 4 steps and a warm-up of 1,000. Each row is a
process of its own. Its whole rate includes start-up, and for evalsvc ten checkpoints, their resume
saves and the store. Its steady rate is that of its second half, which a long run tends to. SB3
has no dueling head, so it trains the smaller, plain net. Run it on a quiet machine:

    python -m benchmarks.train_breakout [--device cuda] [--row sb3:8 --row dqn ...] [--steps N]
"""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click

from benchmarks.contest import NEW_STORE, SCRATCH, Command, second_half_rate, with_scratch
from benchmarks.timing import print_table, timed

ENV = "ALE/Breakout-v5"
TRAIN = (sys.executable, "-c", "from evalsvc_trainer.cli.train import train; train()")
ROWS = {
    "cpu": ("sb3:1", "sb3:8", "dqn", "dqn:fp32", "double", "dueling-double", "rainbow"),
    "cuda": ("sb3:16", "sb3:16:processes", "double", "dueling-double"),
}
"""`sb3:ENVS[:processes]`, or `ALGO[:PRECISION]`. The default is bf16 where the device has it."""
SIZES = {  # steps, SB3's steps, warm-up
    "small": (64, 64, 32),
    "cpu": (20_000, 20_000, 1000),
    "cuda": (100_000, 8000, 1000),
}
SMALL_ROWS = ("sb3:2", "double", "dueling-double")


def measure(
    device: str, small: bool = False, rows: Sequence[str] = (), steps: int | None = None
) -> dict[str, Any]:
    """The figures, ready for JSON. `small` only checks that the benchmark runs."""
    ours, theirs, warmup = SIZES["small" if small else device]
    found = {
        row: _figures(peer_command(row, device, steps or theirs, warmup))
        if row.startswith("sb3")
        else _figures(own_command(row, device, steps or ours, warmup))
        for row in rows or (SMALL_ROWS if small else ROWS[device])
    }
    peers = [figures for row, figures in found.items() if row.startswith("sb3")]
    for figures in found.values() if peers else ():
        best = max(peer["steady_steps_per_second"] for peer in peers)
        figures["times_sb3"] = figures["steady_steps_per_second"] / best
    cost = None
    if {"double", "dueling-double"} <= found.keys():
        plain, dueling = found["double"], found["dueling-double"]
        cost = {
            "time": plain["steady_steps_per_second"] / dueling["steady_steps_per_second"],
            "parameters": dueling["parameters"] / plain["parameters"],
        }
    return {"env": ENV, "device": device, "rows": found, "dueling_over_plain": cost}


def peer_command(row: str, device: str, steps: int, warmup: int, algo: str = "dqn") -> Command:
    _, envs, *processes = row.split(":")
    return (
        *(sys.executable, "-m", "benchmarks.train_sb3", "--env", ENV, "--steps", steps),
        *("--device", device, "--warmup", warmup, "--envs", envs, "--algo", algo),
        *(["--processes"] if processes else []),
    )


def own_command(row: str, device: str, steps: int, warmup: int) -> Command:
    algo, _, precision = row.partition(":")
    return (
        *(*TRAIN, "--env", ENV, "--steps", steps, "--algo", algo, "--device", device),
        *("--set", f"warmup={warmup}", "--set", f"precision={precision or 'auto'}"),
        *("--out", f"{SCRATCH}/run", *NEW_STORE, "--json"),
    )


def _figures(command: Command) -> dict[str, Any]:
    with with_scratch(command) as words:
        timing = timed(*words)
    run = json.loads(timing.output)
    return {key: run[key] for key in ("precision", "parameters", "steps", "updates")} | {
        "seconds": timing.seconds,
        "steps_per_second": run["steps"] / timing.seconds,
        "steady_steps_per_second": second_half_rate(run["curve"]),
        "peak_ram_bytes": timing.peak_ram_bytes,
        "peak_vram_bytes": run.get("peak_vram_bytes"),
    }


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(list(ROWS)), default="cpu", show_default=True)
@click.option("--row", "rows", multiple=True, help="sb3:ENVS[:processes] or ALGO[:PRECISION].")
@click.option("--steps", type=int, help="For every row.")
def main(device: str, rows: tuple[str, ...], steps: int | None) -> None:
    result = measure(device, rows=rows, steps=steps)
    header = ["Trainer", "Precision", "Parameters", "Steps", "Updates", "Seconds"]
    print_table(
        [*header, "Steps/s, whole", "Steady", "Against SB3's best", "RAM MB", "VRAM MB"],
        (
            [
                row,
                run["precision"],
                *(f"{run[key]:,}" for key in ("parameters", "steps", "updates")),
                f"{run['seconds']:.1f}",
                f"{run['steps_per_second']:,.0f}",
                f"{run['steady_steps_per_second']:,.0f}",
                f"{run['times_sb3']:.2f}x" if "times_sb3" in run else "",
                f"{run['peak_ram_bytes'] / 1e6:,.0f}",
                f"{run['peak_vram_bytes'] / 1e6:,.0f}" if run["peak_vram_bytes"] else "",
            ]
            for row, run in result["rows"].items()
        ),
    )
    if cost := result["dueling_over_plain"]:
        print(
            f"\nA dueling head takes {cost['time']:.2f} times as long, "
            f"with {cost['parameters']:.2f} times the parameters."
        )


if __name__ == "__main__":
    main()
