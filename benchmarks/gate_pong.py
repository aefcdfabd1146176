"""The time to fail a clear regression on Pong, beside a peer's 100 episodes of each agent.

The regression is the trained agent with its paddle's up and down swapped. How many pairs the gate
needs depends on the baseline's luck, so it is timed from several seeds.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.contest import Task
from benchmarks.timing import EVALSVC, PONG, print_table, timed

ENV = "ALE/Pong-v5"
SIDES = ("candidate", "baseline")
UP_AND_DOWN_SWAPPED = [0, 1, 3, 2, 5, 4]


def regressed(weights: Path, file: Path) -> Path:
    state = torch.load(weights, map_location="cpu", weights_only=True)
    for name in list(state)[-2:]:
        state[name] = state[name][UP_AND_DOWN_SWAPPED]
    torch.save(state, file)
    return file


def time_gate(candidate: Path, baseline: Path, seed: int) -> tuple[dict[str, Any], int, float]:
    """The score test, the steps that both agents played, and the seconds, with an empty store."""
    rule = ("--baseline", baseline, "--max-drop", 3, "--seed", seed)
    reading = ("--env", ENV, "--assume", "standard", "--device", "cpu")
    with tempfile.TemporaryDirectory() as folder:
        store = ("--db", Path(folder, "new.duckdb"), "--json")
        gate = timed(*EVALSVC, "gate", candidate, *rule, *reading, *store, exits=(1,))
        verdict = json.loads(gate.output)
        runs = [Path(folder, f"{verdict[side]['run_id']}.json") for side in SIDES]
        steps = sum(json.loads(run.read_text())["runtime"]["steps_played"] for run in runs)
    return verdict["rules"][0]["test"], steps, gate.seconds


def rows(
    pair: tuple[Path, Path], seeds: Sequence[int], episodes: int, env_counts: Sequence[int]
) -> Iterator[tuple[object, ...]]:
    gates = []
    for seed in seeds:
        test, steps, seconds = time_gate(*pair, seed)
        gates.append(seconds)
        means = " against ".join(f"{test[f'{side}_mean']:.1f}" for side in SIDES)
        yield f"evalsvc gate --seed {seed}", test["episodes"], steps, means, f"{seconds:.1f}", ""
    for envs in env_counts if episodes else ():
        both = [Task(one, ENV, episodes).by_peer("vector", envs) for one in pair]
        steps, seconds = sum(one.steps for one in both), sum(one.seconds for one in both)
        means = " against ".join(f"{result.score:.1f}" for result in both)
        name = f"`AtariVectorEnv` + batched torch, {envs} envs"
        shares = ", ".join(f"{gate / seconds:.2f}" for gate in gates)
        yield name, episodes, steps, means, f"{seconds:.1f}", shares


@click.command()
@click.option("--weights", type=click.Path(exists=True, path_type=Path), default=PONG)
@click.option("--seed", "seeds", multiple=True, default=(0, 100, 200), type=int)
@click.option("--peer-episodes", default=100, help="0 times the gate alone.")
@click.option("--envs", multiple=True, default=(10, 25), type=int, help="The peer's env counts.")
def main(weights: Path, seeds: Sequence[int], peer_episodes: int, envs: Sequence[int]) -> None:
    header = ("Driver", "Episodes of each", "Steps", "Mean scores", "Seconds", "Gates / this")
    with tempfile.TemporaryDirectory() as folder:
        pair = regressed(weights, Path(folder, "regressed.pth")), weights
        print_table(header, rows(pair, seeds, peer_episodes, envs))


if __name__ == "__main__":
    main()
