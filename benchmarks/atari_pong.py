"""The headline: 30 episodes of a trained Pong agent, beside the peers at each env count."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.contest import Result, Task
from benchmarks.timing import PONG, print_table

NAMES = {"vector": "`AtariVectorEnv` + batched torch", "sb3": "SB3 `evaluate_policy`"}


def rows(
    task: Task, memory: bool, env_counts: dict[str, tuple[int, ...]]
) -> Iterator[tuple[object, ...]]:
    def row(name: str, result: Result) -> tuple[object, ...]:
        figures = (f"{result.steps:,}", f"{result.seconds:.1f}", f"{result.rate:,.0f}")
        ratio, megabytes = ours.rate / result.rate, result.peak_ram_bytes / 1e6
        return (name, *figures, f"{ratio:.2f}", f"{megabytes:,.0f}", f"{result.score:.1f}")

    # Before, between and after the peers, since a shared machine's speed drifts.
    tries, peers = [task.by_evalsvc()], {}
    for peer, counts in env_counts.items():
        peers |= {f"{NAMES[peer]}, {envs} envs": task.by_peer(peer, envs) for envs in counts}
        tries.append(task.by_evalsvc())
    seconds = [result.seconds for result in tries]
    ours = replace(tries[0], seconds=statistics.median(seconds))
    yield row(f"evalsvc, median of {', '.join(f'{one:.1f}' for one in seconds)} s", ours)
    yield from (row(name, result) for name, result in peers.items())
    bare = task.emulator_rate()
    yield ("The emulator alone", "", "", f"{bare:,.0f}", f"{ours.rate / bare:.2f}", "", "")
    if memory:
        many = replace(task, episodes=10 * task.episodes)
        yield row(f"evalsvc, {many.episodes} episodes", many.by_evalsvc())


@click.command()
@click.option("--weights", type=click.Path(exists=True, path_type=Path), default=PONG)
@click.option("--vector", multiple=True, default=(6, 10, 15, 30), help="That peer's env counts.")
@click.option("--sb3", multiple=True, default=(6, 15, 30), help="That peer's env counts.")
@click.option("--memory/--no-memory", default=True, help="Also play ten times the episodes.")
def main(weights: Path, memory: bool, **env_counts: tuple[int, ...]) -> None:
    header = ("Driver", "Steps", "Seconds", "Steps/s", "evalsvc / this", "Peak MB", "Score")
    print_table(header, rows(Task(weights, "ALE/Pong-v5", 30), memory, env_counts))


if __name__ == "__main__":
    main()
