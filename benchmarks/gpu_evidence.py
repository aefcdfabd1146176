"""`make gpu-evidence`: the CUDA tests and benchmarks, offline, into one JSON file.

With `--device cpu --small` the same steps run at a tiny size, to show that they still work.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks import gpu_server, train_breakout
from benchmarks.agents import untrained_atari
from benchmarks.contest import Result, Task, alternating
from benchmarks.timing import EVALSVC, PONG, ROOT, timed
from evalsvc.runtime.engine import engine_on
from evalsvc.runtime.hardware import host_facts, usable_cores

TESTS = ("runtime", "trainer", "agents", "rollout/cluster")
PRECISIONS = ("fp32", "fp16", "int8")
CONTESTS = {30: (27_000, (30,)), 300: (1000, (100,))}
"""By episodes: the cap on steps, and the peer's env counts."""


def tests(device: str, small: bool) -> dict[str, Any]:
    """With no GPU they are collected, and skip."""
    paths = [f"tests/{name}" for name in TESTS[: 1 if small else None]]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "cuda",
        "--continue-on-collection-errors",
    ]
    several = [] if small else ["-n", str(max(usable_cores() // 2, 1))]
    done = subprocess.run([*command, *several, *paths], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout[-6000:], file=sys.stderr)
    return {"exit_status": done.returncode, "summary": done.stdout.strip().splitlines()[-1]}


def precisions(device: str, small: bool) -> dict[str, Any]:
    """The main job, as a whole process: 30 episodes of the Breakout agent."""
    size = ("--episodes", 1, "--max-steps", 20) if small else ()
    rows = [(device, precision) for precision in PRECISIONS[: 1 if small else None]]
    found = {}
    for where, precision in dict.fromkeys([*rows, ("cpu", "fp32")]):
        with tempfile.TemporaryDirectory() as folder:
            flags = ("--device", where, "--precision", precision, "--db", Path(folder, "db"))
            timing = timed(*EVALSVC, "evaluate", "evidence/breakout.pt", *flags, *size, "--json")
        run = json.loads(timing.output)
        kept = {key: run[key] for key in ("steps", "score", "parity", "runtime")}
        found[f"{where} {precision}"] = {"process_seconds": timing.seconds, **kept}
    return found


def server(device: str, small: bool) -> dict[str, Any]:
    counts, calls = ((1,), 10) if small else ((1, max(usable_cores() - 1, 1)), 500)
    return {f"{n} workers": gpu_server.microseconds_a_state(n, calls) for n in counts}


def contests(device: str, small: bool) -> dict[str, Any]:
    """A Nature network on Pong: ours on each device, and ALE's vector env with torch."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        trained = PONG.exists()
        weights = PONG if trained else untrained_atari(Path(folder, "net"), "ALE/Pong-v5", "Nature")
        for episodes, (cap, env_counts) in ({1: (20, (1,))} if small else CONTESTS).items():
            task = Task(weights, "ALE/Pong-v5", episodes, cap, device)
            drivers: dict[str, Callable[[], Result]] = {
                f"evalsvc {where}": replace(task, device=where).by_evalsvc
                for where in (device, "cpu")
            }
            drivers |= {f"vector {n}": partial(task.by_peer, "vector", n) for n in env_counts}
            found[f"{episodes} episodes"] = {"trained": trained, "max_steps": cap} | {
                name: {
                    "steps": results[0].steps,
                    "seconds": [result.seconds for result in results],
                    "steps_per_second": statistics.median(result.rate for result in results),
                    "rollout_seconds": [result.rollout_seconds for result in results],
                }
                for name, results in alternating(drivers, 1 if small else 3).items()
            }
    return found


PARTS: dict[str, Callable[[str, bool], dict[str, Any]]] = {
    "tests": tests,
    "precisions": precisions,
    "server_microseconds_a_state": server,
    "contests": contests,
    "training": train_breakout.measure,
}


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--small", is_flag=True)
@click.option("--commit", required=True, help="Of the code, to be recorded.")
@click.option("--part", "parts", multiple=True, type=click.Choice(list(PARTS)))
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True)
def main(device: str, small: bool, commit: str, parts: tuple[str, ...], output: Path) -> None:
    if (engine := engine_on(device, "fp32")).device != device:
        raise click.ClickException("No NVIDIA GPU is visible. Add --device cpu --small.")
    evidence = {
        "commit": commit,
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "engine": engine.model_dump(),
        "host": host_facts(),
        "part_seconds": (seconds := {}),
    }
    output.parent.mkdir(parents=True, exist_ok=True)
    for name in parts or PARTS:
        start = time.perf_counter()
        evidence[name] = PARTS[name](device, small)
        seconds[name] = round(time.perf_counter() - start)
        output.write_text(json.dumps(evidence, indent=1) + "\n")
        print(f"{name}: {seconds[name]} s", flush=True)
    if evidence.get("tests", {}).get("exit_status"):
        raise click.ClickException("A CUDA test failed.")


if __name__ == "__main__":
    main()
