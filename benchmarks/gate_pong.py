"""The time to fail a clear regression on Pong, beside a peer's 100 episodes of each agent.

The regression is the trained agent with its paddle's up and down swapped.
"""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import torch

from benchmarks.contest import Task
from benchmarks.timing import EVALSVC, PONG, print_table, timed

ENV = "ALE/Pong-v5"
UP_AND_DOWN_SWAPPED = [0, 1, 3, 2, 5, 4]


def regressed(weights: Path, file: Path) -> Path:
    state = torch.load(weights, map_location="cpu", weights_only=True)
    for name in list(state)[-2:]:
        state[name] = state[name][UP_AND_DOWN_SWAPPED]
    torch.save(state, file)
    return file


def rows(
    baseline: Path, folder: Path, episodes: int, env_counts: tuple[int, ...]
) -> Iterator[tuple[object, ...]]:
    candidate = regressed(baseline, folder / "regressed.pth")
    rule = ("--baseline", baseline, "--max-drop", 3)
    reading = ("--env", ENV, "--assume", "standard", "--device", "cpu")
    store = ("--db", folder / "new.duckdb", "--json")
    gate = timed(*EVALSVC, "gate", candidate, *rule, *reading, *store, exits=(1,))
    test = json.loads(gate.output)["rules"][0]["test"]
    means = f"{test['candidate_mean']:.1f} against {test['baseline_mean']:.1f}"
    yield "evalsvc gate", test["episodes"], means, f"{gate.seconds:.1f}", "1"
    for envs in env_counts if episodes else ():
        both = [Task(one, ENV, episodes).by_peer("vector", envs) for one in (candidate, baseline)]
        seconds = sum(result.seconds for result in both)
        means = " against ".join(f"{result.score:.1f}" for result in both)
        name = f"`AtariVectorEnv` + batched torch, {envs} envs"
        yield name, episodes, means, f"{seconds:.1f}", f"{gate.seconds / seconds:.2f}"


@click.command()
@click.option("--weights", type=click.Path(exists=True, path_type=Path), default=PONG)
@click.option("--peer-episodes", default=100, help="0 times the gate alone.")
@click.option("--envs", multiple=True, default=(10, 25), type=int, help="The peer's env counts.")
def main(weights: Path, peer_episodes: int, envs: tuple[int, ...]) -> None:
    header = ("Driver", "Episodes of each", "Mean scores", "Seconds", "Gate / this")
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, rows(weights, Path(folder), peer_episodes, envs))


if __name__ == "__main__":
    main()
