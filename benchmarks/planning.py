"""MuZero with search, beside a jitted and batched mctx search on the same weights."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks.timing import EVALSVC, SHARED, print_table, timed
from evalsvc.evaluation.reading import read_agent
from evalsvc.spec.muzero import MuZeroWeights
from evalsvc.spec.options import EvaluateOptions

AGENTS = {"cartpole": ("CartPole-v1", 0.997), "lunarlander": ("LunarLander-v3", 0.999)}


def row(name: str, episodes: int, simulations: int, rounds: int, python: str) -> list[object]:
    (env, gamma), path = AGENTS[name], SHARED.parent / "agents/muzero" / name / "model.checkpoint"
    weights = read_agent(path, EvaluateOptions(env=env)).body
    assert isinstance(weights, MuZeroWeights)
    flags = ("--env", env, "--episodes", episodes, "--simulations", simulations, "--gamma", gamma)
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(arrays := Path(folder, "weights.npz"), allow_pickle=False, **weights.arrays)
        peer = (python, Path(__file__).with_name("mctx_peer.py"), arrays, env)
        for number in range(rounds):
            store = ("--db", Path(folder, str(number), "new.duckdb"), "--json")
            ours.append(timed(*EVALSVC, "evaluate", path, *flags, "--device", "cpu", *store))
            theirs.append(timed(*peer, episodes, simulations, gamma))
    run, played = json.loads(ours[0].output), json.loads(theirs[0].output)
    seconds = [median(timing.seconds for timing in side) for side in (ours, theirs)]
    rates = run["steps"] / seconds[0], played["steps"] / seconds[1]
    return [
        env,
        f"{run['score']['mean']:.0f}, {played['score']:.0f}",
        f"{seconds[0]:.1f}, {seconds[1]:.1f}",
        f"{rates[0]:,.0f}, {rates[1]:,.0f}",
        f"{rates[0] / rates[1]:.2f}",
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(AGENTS)))
@click.option("--episodes", default=20)
@click.option("--simulations", default=50)
@click.option("--rounds", default=3)
@click.option("--python", default=sys.executable, help="One with mctx and Gymnasium installed.")
def main(names: tuple[str, ...], episodes: int, simulations: int, rounds: int, python: str) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # so that no side parses its libraries anew
    if subprocess.run([python, "-c", "import mctx"], capture_output=True).returncode:
        print("Skipped: install mctx, or name a Python that has it with --python.")
        return
    print_table(
        ("Task", "Score (ours, mctx)", "Seconds", "Steps/s", "Ratio"),
        (row(name, episodes, simulations, rounds, python) for name in names or AGENTS),
    )


if __name__ == "__main__":
    main()
