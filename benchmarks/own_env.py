"""A user's pure-Python environment, beside SB3's `evaluate_policy` on the same zip."""

import json
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import click
from stable_baselines3 import DQN

from benchmarks.busy_env import Busy
from benchmarks.timing import EVALSVC, print_table, timed

TASKS = {  # seconds a step, mean steps, hidden layers, episodes, and the settings of SB3 to try
    "10us": (10e-6, 500, [64, 64], 1000, ("dummy 50", "dummy 125", "subproc 8")),
    "10us-short": (10e-6, 40, [64, 64], 5000, ("dummy 50", "dummy 250", "subproc 8")),
    "5ms": (5e-3, 40, [64, 64], 30, ("subproc 2", "subproc 6", "subproc 10")),
    "large-network": (10e-6, 200, [1024] * 3, 250, ("threads 25", "threads 50", "threads 250")),
}


def loops_for(seconds: float) -> int:
    def cost(loops: int) -> float:
        env = Busy(loops)
        env.reset(seed=0)
        return (
            min(timeit.repeat(partial(env.step, 0), timer=time.process_time, number=20, repeat=10))
            / 20
        )

    return max(1, round((seconds - cost(0)) / (cost(10_000) - cost(0)) * 10_000))


def row(name: str, folder: Path, rounds: int, share: float) -> tuple[object, ...]:
    seconds, steps, hidden, episodes, settings = TASKS[name]
    loops, episodes, model = loops_for(seconds), max(2, int(episodes * share)), folder / "dqn.zip"
    DQN("MlpPolicy", Busy(1), buffer_size=1, policy_kwargs={"net_arch": hidden}, seed=0).save(model)

    def ours(db: str) -> float:
        env = ("--env-factory", "benchmarks.busy_env:Busy", "--env-kwarg", f"loops={loops}")
        flags = ("--env-kwarg", f"steps={steps}", "--episodes", episodes, "--device", "cpu")
        timing = timed(*EVALSVC, "evaluate", model, *env, *flags, "--db", folder / db, "--json")
        return float(json.loads(timing.output)["steps"] / timing.seconds)

    def theirs(setting: str) -> float:
        peer = (sys.executable, "-m", "benchmarks.busy_env", model, loops, steps, episodes)
        timing = timed(*peer, *setting.split())
        return float(json.loads(timing.output)["steps"] / timing.seconds)

    tried = {setting: theirs(setting) for setting in settings}
    best = max(tried, key=tried.__getitem__)
    own_rates, peer_rates = [ours("0.duckdb")], [tried[best]]
    for number in range(1, rounds):
        peer_rates.append(theirs(best))
        own_rates.append(ours(f"{number}.duckdb"))
    own, peer, again = median(own_rates), median(peer_rates), ours("0.duckdb")
    rates = (f"{own:,.0f}", f"{peer:,.0f} ({best})", f"{own / peer:.2f}", f"{again / peer:.2f}")
    return (name, episodes, *rates)


@click.command(help=__doc__)
@click.argument("tasks", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--rounds", default=3)
@click.option("--share", default=1.0, help="Of each task's episodes.")
def main(tasks: tuple[str, ...], rounds: int, share: float) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for name in tasks or TASKS:
            with tempfile.TemporaryDirectory() as folder:
                yield row(name, Path(folder), rounds, share)

    header = ("Task", "Episodes", "Steps/s", "SB3's steps/s", "Ratio", "Ratio of a second run")
    print_table(header, rows())


if __name__ == "__main__":
    main()
