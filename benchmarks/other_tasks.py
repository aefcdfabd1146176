"""Games, network sizes and episode counts other than the headline's, beside the best peer."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.agents import trained_cartpole, untrained_atari
from benchmarks.contest import Task
from benchmarks.timing import SHARED, print_table

# Each size meets two episode counts. The caps keep the whole table to about a quarter of an hour.
ATARI = (
    ("SpaceInvaders", "small", 5, 27_000),
    ("Seaquest", "wide", 5, 27_000),
    ("MsPacman", "Nature", 30, 27_000),
    ("Qbert", "wide", 30, 27_000),
    ("Asterix", "small", 300, 200),
    ("Frostbite", "Nature", 300, 200),
)
ENV_COUNTS = {5: (5,), 10: (10,), 30: (10, 30), 300: (30,)}
# SB3 steps every env until the longest episode ends, so uneven episodes favour few envs.
MANY_EPISODES = {"CartPole-v1": (100, 1000), "LunarLander-v3": (25, 100)}
Row = tuple[object, ...]


def row(name: str, task: Task, peer: str, share: str = "") -> Row:
    env_counts = ENV_COUNTS.get(task.episodes) or MANY_EPISODES[task.env]
    # Before and after the peer, since a shared machine's speed drifts.
    first, theirs = task.by_evalsvc(), task.by_peer_at_its_best(peer, env_counts)
    second = task.by_evalsvc()
    ours = replace(first, seconds=(first.seconds + second.seconds) / 2)
    if peer == "vector":
        share = f"{ours.rate / task.emulator_rate():.0%}"
    rates = (f"{ours.rate:,.0f}", f"{theirs.rate:,.0f} ({peer}, {theirs.envs} envs)")
    seconds = ", ".join(f"{one.seconds:.1f} ({one.rollout_seconds:.1f})" for one in (first, second))
    return (name, task.episodes, seconds, *rates, f"{ours.rate / theirs.rate:.2f}", share)


def atari(folder: Path) -> Iterator[Row]:
    for game, size, episodes, cap in ATARI:
        env = f"ALE/{game}-v5"
        weights = untrained_atari(folder / f"{game}.pt", env, size)
        yield row(f"{game}, {size}", Task(weights, env, episodes, cap), "vector")


def classic(folder: Path) -> Iterator[Row]:
    cartpole = Task(trained_cartpole(folder / "cartpole.pt"), "CartPole-v1", 10)
    lander = Task(SHARED / "torch/udacity_dqn_lunarlander.pth", "LunarLander-v3", 10)
    for task in (cartpole, lander):
        for episodes in (10, 1000):
            yield row(task.env, replace(task, episodes=episodes), "sb3")


def stalled(folder: Path) -> Iterator[Row]:
    weights = untrained_atari(folder / "idle.pt", "ALE/Breakout-v5", "Nature", idle=True)
    yield row("Breakout, never serves", Task(weights, "ALE/Breakout-v5", 30, 2000), "vector")


GROUPS = {"atari": atari, "classic": classic, "stalled": stalled}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: tuple[str, ...]) -> None:
    header = (
        "Task",
        "Episodes",
        "Seconds (rollout)",
        "Steps/s",
        "Peer's steps/s",
        "Ratio",
        "Of emulator",
    )
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, (r for name in groups or GROUPS for r in GROUPS[name](Path(folder))))


if __name__ == "__main__":
    main()
