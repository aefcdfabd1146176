"""PPO on Atari and RecurrentPPO, beside `evaluate_policy` on the same zip.

The policies are SB3's defaults, untrained. Both sides sample actions, so no two episodes match.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import click

from benchmarks.sb3_peer import algorithm, games
from benchmarks.timing import EVALSVC, print_table, timed

TASKS = {
    "ppo": ("CnnPolicy", "PongNoFrameskip-v4", 30, (10, 30)),
    "recurrent-atari": ("CnnLstmPolicy", "PongNoFrameskip-v4", 30, (10, 30)),
    "recurrent": ("MlpLstmPolicy", "Acrobot-v1", 100, (25, 100)),
}
"""The policy, the environment, the episodes, and the env counts that the peer tries."""


def by_evalsvc(path: Path, env: str, episodes: int) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("--env", env, "--episodes", episodes, "--sample", "--device", "cpu", "--json")
        timing = timed(*EVALSVC, "evaluate", path, *flags, "--db", Path(folder, "new.duckdb"))
    return json.loads(timing.output)["steps"], timing.seconds


def by_sb3(path: Path, env: str, episodes: int, envs: int) -> tuple[int, float]:
    timing = timed(sys.executable, "-m", "benchmarks.sb3_peer", path, env, episodes, envs)
    return int(timing.output), timing.seconds


def rows(name: str, folder: Path, scale: float, rounds: int) -> Iterator[list[object]]:
    (policy, env, episodes, env_counts), path = TASKS[name], folder / f"{name}.zip"
    algorithm(path)(policy, games(env, 1), n_steps=128, seed=0).save(path)
    task = (path, env, max(1, round(episodes * scale)))
    drivers = {"evalsvc": partial(by_evalsvc, *task)}
    counts = (min(envs, task[2]) for envs in env_counts)
    drivers |= {f"SB3, {envs} envs": partial(by_sb3, *task, envs) for envs in counts}
    played = [[driver() for driver in drivers.values()] for _ in range(rounds)]
    results = [(own[0][0], median(s for _, s in own)) for own in zip(*played, strict=True)]
    for driver, (steps, seconds) in zip(drivers, results, strict=True):
        ratio = results[0][0] / results[0][1] * seconds / steps
        figures = (f"{steps:,}", f"{seconds:.1f}", f"{steps / seconds:,.0f}", f"{ratio:.2f}")
        yield [f"{name}, {env}", driver, *figures]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(TASKS)))
@click.option("--scale", default=1.0, help="Multiplies the episodes.")
@click.option("--rounds", default=3)
def main(names: tuple[str, ...], scale: float, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            ("Task", "Driver", "Steps", "Seconds", "Steps/s", "evalsvc / this"),
            (row for name in names or TASKS for row in rows(name, Path(folder), scale, rounds)),
        )


if __name__ == "__main__":
    main()
