"""How busy 64 workers stay: a simulation, with the product's own rules and measured task times.

The times are CPU seconds of one real evaluation, played in this process.
"""

import heapq
import itertools
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np

from benchmarks.timing import EVALSVC, PONG, ROOT, markdown_table, timed, write_block
from evalsvc.comparison.halving import FEWEST_EPISODES, Outcomes, race
from evalsvc.evaluation.numerics import kept_reference
from evalsvc.evaluation.play import play, sample_states
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import measured, record
from evalsvc.evaluation.series import checkpoints_ahead
from evalsvc.export.parity import REFERENCE_THREADS
from evalsvc.rollout.assignment import Assignment, Work, assign
from evalsvc.rollout.batch import Batch
from evalsvc.rollout.pool import OnProgress, Pool, Rollout
from evalsvc.rollout.shards import write_shard
from evalsvc.rollout.worker import Worker
from evalsvc.runtime.engine import choose_engine
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store

WORKERS, EPISODES, POLL_SECONDS = 64, 30, 0.02
AGENTS = {
    "Breakout": (ROOT / "evidence/breakout.pt", {}),
    "Pong": (PONG, {"env": "ALE/Pong-v5", "assume": "standard", "gamma": 0.99}),
}
type Process = Iterator[float]
"""Yields the seconds that it takes, piece by piece."""


@dataclass(frozen=True)
class TaskTimes:
    """In seconds; all but the first two are for one checkpoint."""

    start: float
    load_game: float
    prepare: float
    open_model: float
    batch_step: dict[int, float]
    """By the episodes in the batch, from one to a full batch."""
    calls: list[float]
    """That recording makes of a worker."""
    reference: float
    analysis: float
    commit: float
    episodes: list[tuple[float, int]]
    """Scores and lengths."""


class TimedPool(Pool):
    """One worker, in this process."""

    workers = 1
    _choose_engine = staticmethod(choose_engine)

    def __init__(self) -> None:
        super().__init__(None)
        self.worker, self.calls = Worker(), list[float]()
        self.batch_steps: list[tuple[int, int, float]] = []

    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> float:
        batch = Batch(rollout, self.worker.model(rollout), self.worker.games(rollout), 1)
        waiting = deque(seeds)
        while waiting or batch.unfinished:
            while waiting and batch.unfinished < rollout.batch_size:
                batch.add([waiting.popleft()])
            size, steps, start = batch.unfinished, batch.steps, time.thread_time()
            for seed, shard in batch.advance():
                write_shard(folder, seed, shard)
            self.batch_steps.append((size, batch.steps - steps, time.thread_time() - start))
        on_progress(seeds, batch.steps)
        return 0.0

    def call(self, method: str, rollout: Rollout, *arguments: object) -> Any:
        result, seconds = _timed(getattr(self.worker, method), rollout, *arguments)
        self.calls.append(seconds)
        return result

    def close(self) -> None:
        """It started no process."""


def _timed(function: Callable[..., Any], *arguments: object) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def task_times(path: Path, **settings: Any) -> TaskTimes:
    with tempfile.TemporaryDirectory() as folder, TimedPool() as pool:
        options = EvaluateOptions(db=Path(folder, "new.duckdb"), device="cpu", **settings)
        store, seeds = Store(options.db), options.seeds
        brief = options.model_copy(update={"max_steps": 2})
        record(prepare(path, brief, store, pool), seeds[:1], store)  # imports, and makes the store
        pool.worker = Worker()
        prepared, preparing = _timed(prepare, path, options, store, pool)
        size = prepared.rollout.batch_size
        _, opening = _timed(pool.worker.model(prepared.rollout).session)
        _, loading = _timed(pool.worker.games(prepared.rollout).load, size)
        pool.batch_steps.clear()
        pool.calls.clear()
        play(prepared, seeds)
        _, reference = _timed(kept_reference, prepared, sample_states(prepared, seeds).inputs)
        with store.draft() as draft:
            run, measuring = _timed(measured, prepared, seeds, store, draft)
            _, commit = _timed(store.finish, draft, run)
    sizes, steps, seconds = np.array(pool.batch_steps).T
    seen = np.unique(sizes[steps > 0])
    a_step = [seconds[sizes == n].sum() / steps[sizes == n].sum() for n in seen]
    imports = "import evalsvc.cli.main, evalsvc.evaluation.series"
    return TaskTimes(
        start=timed(EVALSVC[0], "-c", imports).cpu_seconds,
        load_game=loading / size,
        prepare=preparing,
        open_model=opening,
        batch_step={n: n * float(np.interp(n, seen, a_step)) for n in range(1, size + 1)},
        calls=pool.calls,
        reference=reference,
        analysis=measuring - sum(pool.calls),
        commit=commit,
        episodes=[(one.score, one.steps) for one in run.episodes],
    )


class Simulation:
    """The parent has cores of its own: for its main thread, one analysis and one reference."""

    def __init__(self, times: TaskTimes, workers: int = WORKERS) -> None:
        self.times, self.now, self.busy = times, times.start, list[tuple[float, float]]()
        self.last_played = 0.0
        self._heap: list[tuple[float, int, Process]] = []
        self._order, self._free_at = itertools.count(), defaultdict[str, float](float)
        self._queue: list[Work] = []
        self._unfinished: dict[Work, int] = {}
        self._call_seconds: dict[Work, float] = {}
        silent: Any = SimpleNamespace(send=lambda _: None)
        self._workers = [Assignment(silent) for _ in range(workers)]
        for worker in self._workers:
            self._begin(self._serve(worker))

    def folder(self, checkpoints: int, episodes: int, *, overlap: bool = True) -> None:
        """As `evaluate_series` goes."""
        batch_size, begun = max(self.times.batch_step), deque[list[bool]]()
        ahead = checkpoints_ahead(len(self._workers), batch_size, episodes) * overlap
        for number in range(checkpoints):
            self._run(self._hold("main thread", self.times.prepare))
            begun.append(self._begin(self._evaluate(number, episodes)))
            while len(begun) > (ahead if number < checkpoints - 1 else 0):
                self._run(self._commit(begun.popleft(), episodes))

    def select(self, checkpoints: int, episodes: int) -> None:
        """As `select_best` goes. The checkpoints are equally strong."""
        played, begun = dict.fromkeys(range(checkpoints), FEWEST_EPISODES), []
        for number in played:
            self._run(self._hold("main thread", self.times.prepare))
            begun.append(self._begin(self._play(number, range(FEWEST_EPISODES))))

        def play_to(left: Sequence[int], count: int) -> dict[int, Outcomes]:
            begun.extend(self._begin(self._play(one, range(played[one], count))) for one in left)
            self._run(self._until(lambda: all(begun)))
            played.update(dict.fromkeys(left, count))
            drawn = {one: [self._episode(one, seed) for seed in range(count)] for one in left}
            return {one: Outcomes(*np.array(drawn[one]).T) for one in left}

        race(play_to, checkpoints, episodes)
        self._run(self._hold("main thread", self.times.prepare))
        self._run(self._commit(self._begin(self._evaluate(checkpoints, episodes)), episodes))

    def busy_share(self, start: float, end: float) -> float:
        within = np.clip(self.busy, start, end)
        return float(np.diff(within).sum() / (end - start) / len(self._workers))

    def _evaluate(self, number: int, episodes: int) -> Process:
        yield from self._play(number, range(episodes))
        reference = self._begin(self._hold("reference", self.times.reference / REFERENCE_THREADS))
        yield from self._hold("analysis", self.times.analysis * self._scale(episodes))
        for seconds in self.times.calls:
            call = Work(message=b"", step_timeout=0, interrupts=True)
            self._call_seconds[call] = seconds
            yield from self._submit(call, 1)
        yield from self._until(lambda: reference)

    def _commit(self, evaluated: list[bool], episodes: int) -> Process:
        yield from self._until(lambda: evaluated)
        yield from self._hold("main thread", self.times.commit * self._scale(episodes))

    def _scale(self, episodes: int) -> float:
        return episodes / len(self.times.episodes)

    def _play(self, number: int, seeds: range) -> Process:
        size = {"batch_size": max(self.times.batch_step), "workers": len(self._workers)}
        work = Work(
            message=b"", step_timeout=0, folder=Path(str(number)), seeds=deque(seeds), **size
        )
        yield from self._submit(work, len(seeds)) if seeds else ()

    def _submit(self, work: Work, count: int) -> Process:
        self._unfinished[work] = count
        self._queue.append(work)
        assign(self._queue, self._workers)
        yield from self._until(lambda: not self._unfinished[work])

    def _episode(self, number: int, seed: int) -> tuple[float, int]:
        draw = np.random.default_rng([number, seed]).integers(len(self.times.episodes))
        return self.times.episodes[draw]

    def _serve(self, worker: Assignment) -> Process:
        times, steps_left, games, opened = self.times, dict[int, int](), 0, None
        while True:
            yield from self._until(lambda: worker.call or worker.seeds)
            if call := worker.call:
                yield from self._work(self._call_seconds[call])
                worker.call, self._unfinished[call] = None, 0
            else:
                for seed in worker.seeds.keys() - steps_left.keys():
                    steps_left[seed] = self._episode(int(str(worker.folder)), seed)[1]
                size = len(steps_left)
                steps = min(*steps_left.values(), 1 + int(POLL_SECONDS / times.batch_step[size]))
                seconds = steps * times.batch_step[size] + max(size - games, 0) * times.load_game
                seconds += times.open_model * (opened != worker.folder)
                games, opened = max(games, size), worker.folder
                yield from self._work(seconds)
                steps_left = {seed: n - steps for seed, n in steps_left.items()}
                if not (ended := [seed for seed, n in steps_left.items() if not n]):
                    continue
                for seed in ended:
                    del steps_left[seed]
                    self._unfinished[worker.seeds.pop(seed)] -= 1
                self.last_played = self.now
            assign(self._queue, self._workers)

    def _work(self, seconds: float) -> Process:
        self.busy.append((self.now, self.now + seconds))
        yield seconds

    def _hold(self, name: str, seconds: float) -> Process:
        """One at a time, in the order of asking."""
        self._free_at[name] = max(self._free_at[name], self.now) + seconds
        yield self._free_at[name] - self.now

    def _until(self, holds: Callable[[], object]) -> Process:
        while not holds():
            yield POLL_SECONDS

    def _begin(self, process: Process) -> list[bool]:
        """Gives a list that is empty until the process has ended."""
        ended: list[bool] = []

        def to_its_end() -> Process:
            yield from process
            ended.append(True)

        heapq.heappush(self._heap, (self.now, next(self._order), to_its_end()))
        return ended

    def _run(self, main: Process) -> None:
        ended = self._begin(main)
        while not ended:
            self.now, _, process = heapq.heappop(self._heap)
            if (seconds := next(process, None)) is not None:
                heapq.heappush(self._heap, (self.now + seconds, next(self._order), process))


JOBS: dict[str, Callable[[Simulation], None]] = {
    "a folder of 50, one at a time": lambda one: one.folder(50, EPISODES, overlap=False),
    "a folder of 50": lambda one: one.folder(50, EPISODES),
    "a folder of 200": lambda one: one.folder(200, EPISODES),
    "`select` among 50": lambda one: one.select(50, EPISODES),
}


def rows(name: str, times: TaskTimes) -> Iterator[tuple[str, ...]]:
    for job, run in JOBS.items():
        run(done := Simulation(times))
        shares = (done.busy_share(done.busy[0][0], done.last_played), done.busy_share(0, done.now))
        yield (f"{name}, {job}", f"{done.now:.0f}", *(f"{share:.0%}" for share in shares))


def times_row(name: str, times: TaskTimes) -> tuple[str, ...]:
    size, steps = max(times.batch_step), sum(length for _, length in times.episodes)
    playing = steps * times.batch_step[size] / size
    recording = (sum(times.calls), times.reference, times.analysis, times.commit)
    return (name, *(f"{seconds:.2f}" for seconds in (times.prepare, playing, *recording)))


@click.command(help=__doc__)
def main() -> None:
    found = {
        name: task_times(path, episodes=EPISODES, **reading)
        for name, (path, reading) in AGENTS.items()
        if path.exists()
    }
    tasks = ("Read and export", "Play", "Calls to a worker", "Reference", "Analysis", "Store")
    simulated = markdown_table(
        ("Work", "Seconds", "Busy, from the first episode to the last", "Busy, whole command"),
        (row for name, times in found.items() for row in rows(name, times)),
    )
    timings = markdown_table(
        ("CPU seconds a checkpoint", *tasks), itertools.starmap(times_row, found.items())
    )
    write_block("many_workers", f"{simulated}\n{timings}")


if __name__ == "__main__":
    main()
