"""Evaluates many checkpoints, with the next ones playing while the last is recorded."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from evalsvc.evaluation.play import play
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.record import record
from evalsvc.rollout.pool import Pool
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

MOST_IN_PLAY = 16
type Begun = tuple[Path, PreparedAgent | BadInput, Future[None] | None]


def evaluate_series(
    paths: Sequence[Path], options: EvaluateOptions, store: Store, pool: Pool
) -> Iterator[tuple[Path, Run | BadInput]]:
    """In the order of `paths`. A checkpoint that fails gives its error, and the rest go on."""
    begun, threads = deque[Begun](), ThreadPoolExecutor(MOST_IN_PLAY)
    try:
        for path in paths:
            try:
                prepared = prepare(path, options, store, pool)
            except BadInput as error:
                begun.append((path, error, None))
                continue
            ahead = _checkpoints_ahead(prepared) if len(paths) > 1 else 0
            folders = [one.folder for _, one, _ in begun if isinstance(one, PreparedAgent)]
            overlaps = ahead and prepared.folder not in folders  # a copy reuses the episodes
            begun.append((path, prepared, threads.submit(_play, prepared) if overlaps else None))
            while len(begun) > ahead:
                yield _recorded(*begun.popleft(), store)
        while begun:
            yield _recorded(*begun.popleft(), store)
    finally:  # after Ctrl-C, closing the pool ends those in play
        threads.shutdown(wait=False, cancel_futures=True)


def _checkpoints_ahead(prepared: PreparedAgent) -> int:
    """Enough to fill every worker's batch while one is recorded."""
    # A GPU's memory is measured one model at a time. The user's env is replayed as it is prepared.
    if prepared.engine.device == "cuda" or prepared.protocol.own_env:
        return 0
    places = prepared.pool.workers * prepared.rollout.batch_size
    return min(math.ceil(places / prepared.options.episodes), prepared.pool.workers, MOST_IN_PLAY)


def _play(prepared: PreparedAgent) -> None:
    play(prepared, prepared.options.seeds)
    if prepared.costs.steps_played:  # its own share of the workers' time, not its wait for them
        prepared.costs.clock.seconds["rollout"] = (
            prepared.costs.worker_seconds / prepared.pool.workers
        )


def _recorded(
    path: Path, prepared: PreparedAgent | BadInput, playing: Future[None] | None, store: Store
) -> tuple[Path, Run | BadInput]:
    if isinstance(prepared, BadInput):
        return path, prepared
    try:
        if playing:
            playing.result()
        return path, record(prepared, prepared.options.seeds, store)
    except BadInput as error:
        return path, error
