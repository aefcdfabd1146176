"""One piece of work by evalsvc or by a peer, as a whole process with nothing cached."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.timing import EVALSVC, PEERS, timed

SCRATCH = "{scratch}"
"""In a command, a new and empty folder."""
NEW_STORE = ("--db", f"{SCRATCH}/new.duckdb")
type Command = tuple[object, ...]


@dataclass(frozen=True)
class Result:
    steps: int
    """In the episodes that were asked for."""
    seconds: float
    cpu_seconds: float
    score: float | None = None
    """The best checkpoint's mean."""
    rollout_seconds: float | None = None
    steady_rate: float | None = None
    """Steps a second of a peer's loop, or of the second half of a training run."""

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


@contextmanager
def with_scratch(command: Command) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield [str(word).replace(SCRATCH, folder) for word in command]


def run(command: Command) -> Result:
    """The command prints a line of JSON, or one for each checkpoint."""
    with with_scratch(command) as words:
        timing = timed(*words)
    lines = [json.loads(line) for line in timing.output.splitlines()]
    rollouts = [
        line.get("runtime", {}).get("phase_seconds", {}).get("rollout", 0) for line in lines
    ]
    scores = [line["score"] for line in lines if "score" in line]
    return Result(
        steps=sum(line.get("steps_played") or line["steps"] for line in lines),
        seconds=timing.seconds,
        cpu_seconds=timing.cpu_seconds,
        score=max((one["mean"] if isinstance(one, dict) else one for one in scores), default=None),
        rollout_seconds=sum(rollouts) or None,
        steady_rate=second_half_rate(curve)
        if (curve := lines[0].get("curve"))
        else lines[0].get("steady_rate"),
    )


def second_half_rate(curve: list[dict[str, Any]]) -> float:
    last = curve[-1]
    middle = next(point for point in curve if point["step"] >= last["step"] / 2)
    steps, seconds = (last[key] - middle[key] for key in ("step", "wall_seconds"))
    return float(steps / seconds)


@dataclass(frozen=True)
class Task:
    weights: Path
    """A plain state dict, or a folder of them."""
    env: str
    episodes: int
    max_steps: int = 27_000
    device: str = "cpu"
    serve: str | None = None

    @property
    def _flags(self) -> Command:
        size = ("--episodes", self.episodes, "--max-steps", self.max_steps)
        serve = ("--serve", self.serve) if self.serve else ()
        return ("--env", self.env, *size, "--device", self.device, *serve)

    def evalsvc(self, verb: str = "evaluate") -> Command:
        reading = ("--assume", "standard", "--gamma", 0.99)
        return (*EVALSVC, verb, self.weights, *self._flags, *reading, *NEW_STORE, "--json")

    def peer(self, name: str, envs: int) -> Command:
        return (*PEERS, name, "--weights", self.weights, "--envs", envs, *self._flags)

    def by_evalsvc(self) -> Result:
        return run(self.evalsvc())

    def by_peer(self, name: str, envs: int) -> Result:
        return run(self.peer(name, envs))


def alternating(
    drivers: Mapping[str, Callable[[], Result]], rounds: int
) -> dict[str, list[Result]]:
    """Each driver once a round, since a shared machine's speed drifts."""
    results: dict[str, list[Result]] = {name: [] for name in drivers}
    for _ in range(rounds):
        for name, driver in drivers.items():
            results[name].append(driver())
    return results
