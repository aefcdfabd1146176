"""One evaluation by evalsvc or by a peer, as a whole process with nothing cached."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import EVALSVC, PEERS, timed
from evalsvc.runtime.hardware import usable_cores


@dataclass(frozen=True)
class Result:
    steps: int
    """In the episodes that were asked for."""
    score: float
    seconds: float
    peak_ram_bytes: int
    envs: int | None = None
    rollout_seconds: float | None = None

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


@dataclass(frozen=True)
class Task:
    weights: Path
    env: str
    episodes: int
    max_steps: int = 27_000
    device: str = "cpu"

    @property
    def _flags(self) -> tuple[object, ...]:
        size = ("--episodes", self.episodes, "--max-steps", self.max_steps)
        return ("--env", self.env, *size, "--device", self.device)

    def by_evalsvc(self) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            reading = ("--assume", "standard", "--gamma", 0.99)
            store = ("--db", Path(folder, "new.duckdb"), "--json")
            timing = timed(*EVALSVC, "evaluate", self.weights, *self._flags, *reading, *store)
        run = json.loads(timing.output)
        figures = (run["steps"], run["score"]["mean"], timing.seconds, timing.peak_ram_bytes)
        return Result(*figures, rollout_seconds=run["runtime"]["phase_seconds"]["rollout"])

    def by_peer(self, peer: str, envs: int) -> Result:
        timing = timed(*PEERS, peer, "--weights", self.weights, "--envs", envs, *self._flags)
        figures = json.loads(timing.output)
        return Result(
            **figures, seconds=timing.seconds, peak_ram_bytes=timing.peak_ram_bytes, envs=envs
        )

    def by_peer_at_its_best(self, peer: str, env_counts: Iterable[int]) -> Result:
        results = (self.by_peer(peer, envs) for envs in env_counts)
        return max(results, key=lambda result: result.rate)

    def emulator_rate(self) -> float:
        """Steps a second of the bare emulator on every core at once."""

        def one_core(_: int) -> float:
            figures = json.loads(timed(*PEERS, "emulator", "--env", self.env).output)
            return float(figures["steps_per_second"])

        with ThreadPoolExecutor(usable_cores()) as threads:
            return sum(threads.map(one_core, range(usable_cores())))


def alternating(
    drivers: Mapping[str, Callable[[], Result]], rounds: int
) -> dict[str, list[Result]]:
    """Each driver once a round, since a shared machine's speed drifts."""
    results: dict[str, list[Result]] = {name: [] for name in drivers}
    for _ in range(rounds):
        for name, driver in drivers.items():
            results[name].append(driver())
    return results
