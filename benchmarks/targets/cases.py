"""What each row of the table measures. The sizes keep the whole to half an hour on two cores."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product, starmap
from pathlib import Path

from benchmarks import train_breakout
from benchmarks.contest import Command, Task
from benchmarks.timing import PONG

CHECKPOINTS, EPISODES = 50, 30
GAMES = {
    "SpaceInvaders": "small",
    "Asterix": "small",
    "MsPacman": "Nature",
    "Frostbite": "Nature",
    "Seaquest": "wide",
    "Qbert": "wide",
}
PEER_NAMES = {"vector": "vector loop", "sb3": "SB3"}
type Setting = tuple[int, bool]
"""A peer's envs, and whether torch leaves all cores but one to them."""


@dataclass(frozen=True)
class Peer:
    """At one setting."""

    name: str
    command: Command
    trial: Command
    """A short version, by which the best setting is chosen."""


@dataclass(frozen=True)
class Case:
    name: str
    size: str
    ours: Command
    peers: tuple[Peer, ...]
    """With none, the case is held against the sum of its own rollouts."""
    target: float
    by_time: bool = False
    """The sides play different numbers of steps on purpose, so their seconds are compared."""


@dataclass(frozen=True)
class Sizes:
    folder: Path
    """For the agents that a row makes."""
    scale: float
    checkpoints: int = CHECKPOINTS

    def of(self, count: int) -> int:
        return math.ceil(count * self.scale)


def _peers(name: str, task: Task, trial: Task, settings: Iterable[Setting]) -> tuple[Peer, ...]:
    def at(envs: int, one_thread: bool) -> Peer:
        flags = ("--threads", 1) * one_thread
        words = f"{PEER_NAMES[name]}, {envs} envs" + ", one torch thread" * one_thread
        return Peer(words, task.peer(name, envs) + flags, trial.peer(name, envs) + flags)

    return tuple(starmap(at, settings))


def _breakouts(sizes: Sizes, episodes: int, max_steps: int) -> tuple[Task, str]:
    from benchmarks.agents import noisy_breakouts

    folder = noisy_breakouts(sizes.folder / "run", sizes.checkpoints)
    task = Task(folder, "ALE/Breakout-v5", episodes, sizes.of(max_steps), serve="fire")
    each = f"{episodes} episodes each, cut at {task.max_steps:,} steps"
    return task, f"{sizes.checkpoints} checkpoints, {each}"


def best_of_50(sizes: Sizes) -> Iterator[Case]:
    task, size = _breakouts(sizes, EPISODES, 100)
    trial = replace(task, weights=min(task.weights.iterdir()))
    peers = _peers("vector", task, trial, product((10, 30), (False, True)))
    yield Case("Breakout", size, task.evalsvc("select"), peers, 10, by_time=True)


def pong(sizes: Sizes) -> Iterator[Case]:
    task = Task(PONG, "ALE/Pong-v5", EPISODES)
    task = task if sizes.scale >= 1 else replace(task, max_steps=sizes.of(2500))
    trial = replace(task, max_steps=sizes.of(100))
    peers = _peers("vector", task, trial, product((6, 15), (False, True)))
    peers += _peers("sb3", task, trial, [(6, False)])
    cut = f"episodes, cut at {task.max_steps:,} steps" if sizes.scale < 1 else "whole episodes"
    yield Case("Pong", f"{EPISODES} {cut}", task.evalsvc(), peers, 2.8)


def games(sizes: Sizes) -> Iterator[Case]:
    from benchmarks.agents import untrained_atari

    settings = ((6, False), (15, True))
    for game, network in GAMES.items():
        env = f"ALE/{game}-v5"
        weights = untrained_atari(sizes.folder / f"{game}.pt", env, network)
        task = Task(weights, env, EPISODES, sizes.of(200))
        peers = _peers("vector", task, replace(task, max_steps=sizes.of(40)), settings)
        size = f"{EPISODES} episodes, cut at {task.max_steps:,} steps"
        yield Case(f"{game}, {network}", size, task.evalsvc(), peers, 2)


def classic(sizes: Sizes) -> Iterator[Case]:
    from benchmarks.agents import trained_cartpole, trained_lander

    cartpole = trained_cartpole(sizes.folder / "cartpole.pt")
    lander = trained_lander(sizes.folder / "lander.pt")
    # SB3 steps every env until the longest episode ends, so uneven episodes favour few envs.
    tasks = (
        ("CartPole-v1", cartpole, ((100, False), (200, False))),
        ("LunarLander-v3", lander, ((10, True), (25, True))),
    )
    for env, weights, settings in tasks:
        many, name = Task(weights, env, sizes.of(1000)), env.partition("-")[0]
        peers = _peers("sb3", many, replace(many, episodes=sizes.of(200)), settings)
        yield Case(name, f"{many.episodes:,} episodes", many.evalsvc(), peers, 2)
        few = replace(many, episodes=10)
        yield Case(
            f"{name}, ten", "10 episodes", few.evalsvc(), _peers("sb3", few, few, [(10, True)]), 1
        )


def training(sizes: Sizes) -> Iterator[Case]:
    steps = max(sizes.of(1000), 160)
    warmup = steps // 5

    def sb3(algo: str) -> Iterator[Peer]:
        for envs in (1, 8):
            full, trial = (
                train_breakout.peer_command(f"sb3:{envs}", "cpu", steps // n, warmup // n, algo)
                for n in (1, 5)
            )
            yield Peer(f"SB3's {algo.upper()}, {envs} env{'s' * (envs > 1)}", full, trial)

    for ours, theirs, target in (
        ("dqn", "dqn", 2.5),
        ("qr-dqn", "qr-dqn", 2.5),
        ("rainbow", "dqn", 1.5),
    ):
        command = train_breakout.own_command(ours, "cpu", steps, warmup)
        size = f"{steps:,} steps, of which {warmup:,} warm up"
        yield Case(f"`{ours}`", size, command, tuple(sb3(theirs)), target)


def folder(sizes: Sizes) -> Iterator[Case]:
    task, size = _breakouts(sizes, 10, 150)
    yield Case("Breakout", size, task.evalsvc(), (), 1.05)


@dataclass(frozen=True)
class Row:
    work: str
    target: str
    cases: Callable[[Sizes], Iterator[Case]]
    others_agents: bool = False
    """It plays checkpoints that the repository does not hold."""


ROWS = {
    "select": Row(
        "The best of 50 Atari checkpoints, against the vector loop's full grid", "10x", best_of_50
    ),
    "pong": Row(
        "Pong, 30 episodes, against the faster of the vector loop and SB3", "2.8x", pong, True
    ),
    "games": Row("Six other games, and small and wide networks", "2x in each", games),
    "classic": Row(
        "1,000 CartPole and LunarLander episodes, against SB3", "2x; 1x for ten", classic, True
    ),
    "training": Row(
        "Training on Breakout, against SB3's DQN and QR-DQN", "2.5x; 1.5x for `rainbow`", training
    ),
    "folder": Row("A folder of 50, over the sum of its rollouts", "+5%", folder),
}
