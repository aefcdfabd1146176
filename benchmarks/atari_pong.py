"""The headline: 30 episodes of a trained Pong agent, beside the peers."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import click

from benchmarks.contest import Result, Task, alternating
from benchmarks.timing import PONG, print_table

NAMES = {"vector": "`AtariVectorEnv` + batched torch", "sb3": "SB3 `evaluate_policy`"}


def rows(
    task: Task, rounds: int, memory: bool, env_counts: dict[str, tuple[int, ...]]
) -> Iterator[tuple[object, ...]]:
    def row(name: str, results: list[Result]) -> tuple[object, ...]:
        rate, megabytes = median(one.rate for one in results), results[0].peak_ram_bytes / 1e6
        seconds = ", ".join(f"{one.seconds:.1f}" for one in results)
        figures = (f"{results[0].steps:,}", seconds, f"{rate:,.0f}", f"{ours / rate:.2f}")
        return (name, *figures, f"{megabytes:,.0f}", f"{results[0].score:.1f}")

    drivers: dict[str, Callable[[], Result]] = {"evalsvc": task.by_evalsvc}
    for peer, counts in env_counts.items():
        drivers |= {f"{NAMES[peer]}, {n} envs": partial(task.by_peer, peer, n) for n in counts}
    found = alternating(drivers, rounds)
    ours = median(one.rate for one in found["evalsvc"])
    yield from (row(name, results) for name, results in found.items())
    bare = task.emulator_rate()
    yield ("The emulator alone", "", "", f"{bare:,.0f}", f"{ours / bare:.2f}", "", "")
    if memory:
        many = replace(task, episodes=10 * task.episodes)
        yield row(f"evalsvc, {many.episodes} episodes", [many.by_evalsvc()])


@click.command()
@click.option("--weights", type=click.Path(exists=True, path_type=Path), default=PONG)
@click.option("--vector", multiple=True, default=(6, 10, 15), help="That peer's env counts.")
@click.option("--sb3", multiple=True, default=(3, 6), help="That peer's env counts.")
@click.option("--rounds", default=3)
@click.option("--memory/--no-memory", default=True, help="Also play ten times the episodes.")
def main(weights: Path, rounds: int, memory: bool, **env_counts: tuple[int, ...]) -> None:
    header = ("Driver", "Steps", "Seconds", "Steps/s", "evalsvc / this", "Peak MB", "Score")
    print_table(header, rows(Task(weights, "ALE/Pong-v5", 30), rounds, memory, env_counts))


if __name__ == "__main__":
    main()
