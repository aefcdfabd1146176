"""Evaluates many checkpoints, with the next ones playing while the last are recorded."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from evalsvc.evaluation.play import play
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.reading import Describer
from evalsvc.evaluation.record import measured, record
from evalsvc.evaluation.reuse import is_reproducible
from evalsvc.rollout.pool import Pool
from evalsvc.spec.agent import UserFunction, UserModule
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

MOST_AHEAD, MOST_MODEL_BYTES = 32, 512 << 20
type Finish = Callable[[], Run]
"""What is left for the main thread, which stores the runs in their order."""
type Begun = tuple[Path, Path | None, Future[Finish]]
"""A checkpoint, and the folder of its episodes."""


def evaluate_series(
    paths: Sequence[Path], options: EvaluateOptions, store: Store, pool: Pool
) -> Iterator[tuple[Path, Run | BadInput]]:
    """In the order of `paths`. A checkpoint that fails gives its error, and the rest go on."""
    begun, threads, describe = deque[Begun](), ThreadPoolExecutor(MOST_AHEAD + 1), None
    with ExitStack() as drafts:
        # After Ctrl-C, closing the pool ends those in play.
        drafts.callback(threads.shutdown, wait=False, cancel_futures=True)
        for path in paths:
            future = Future[Finish]()
            try:  # One describer, since making the user's environment needs an idle worker.
                describe = describe or Describer(options, pool)
                prepared = prepare(path, options, store, pool, describe)
            except BadInput as error:
                future.set_exception(error)
                begun.append((path, None, future))
                continue
            ahead = _ahead_of(prepared) if len(paths) > 1 else 0
            # A copy waits, and then reuses the episodes.
            if ahead and all(prepared.folder != folder for _, folder, _ in begun):
                future = threads.submit(_in_thread, prepared, store, drafts)
            else:
                future.set_result(partial(record, prepared, options.seeds, store))
            begun.append((path, prepared.folder, future))
            while len(begun) > ahead:
                yield _finished(*begun.popleft())
        while begun:
            yield _finished(*begun.popleft())


def checkpoints_ahead(workers: int, batch_size: int, episodes: int) -> int:
    """Enough to fill every worker's batch twice, since the oldest may be the last to end."""
    return min(1 + math.ceil(2 * workers * batch_size / episodes), workers, MOST_AHEAD)


def _ahead_of(prepared: PreparedAgent) -> int:
    if prepared.engine.device == "cuda":  # its memory is measured one model at a time
        return 0
    ahead = checkpoints_ahead(
        prepared.pool.workers, prepared.rollout.batch_size, prepared.options.episodes
    )
    return min(ahead, math.ceil(MOST_MODEL_BYTES / prepared.model.size_bytes))


def _in_thread(prepared: PreparedAgent, store: Store, drafts: ExitStack) -> Finish:
    seeds, costs = prepared.options.seeds, prepared.costs
    play(prepared, seeds)
    if costs.steps_played:  # its own share of the workers' time, not its wait for them
        costs.clock.seconds["rollout"] = costs.worker_seconds / prepared.pool.workers
    is_reproducible(prepared, seeds)
    if not _may_be_measured_in_a_thread(prepared):
        return partial(record, prepared, seeds, store)
    with ExitStack() as stack:
        draft = stack.enter_context(store.draft())
        run = measured(prepared, seeds, store, draft)
        drafts.push(stack.pop_all())  # for a command that stops before this run's turn

    def finish() -> Run:
        stored = store.finish(draft, run.model_copy(update={"created_at": datetime.now(UTC)}))
        prepared.pool.memory.restart()
        return stored.record

    return finish


def _may_be_measured_in_a_thread(prepared: PreparedAgent) -> bool:
    """Churn needs the run before. And making a game or running the user's code redirects
    standard output, to which the main thread may be printing."""
    makes_a_game = not prepared.protocol.atari or prepared.model.recurrent
    users_code = isinstance(prepared.agent.body, UserModule | UserFunction)
    return not (prepared.options.diagnostics or makes_a_game or users_code)


def _finished(path: Path, _: Path | None, future: Future[Finish]) -> tuple[Path, Run | BadInput]:
    try:
        return path, future.result()()
    except BadInput as error:
        return path, error
