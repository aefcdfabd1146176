"""Follow a training run: evaluate or gate each checkpoint once."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsvc.api.arrivals import Arrivals
from evalsvc.api.evaluate import Failure
from evalsvc.checkpoints.hub import with_fetched
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.record import record
from evalsvc.gating.history import history, is_latest, is_run_of
from evalsvc.gating.inputs import NAMES, read_inputs, settled
from evalsvc.gating.run import decide
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.gate import GateOptions, gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.errors import StoreLocked
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

FOLDER_PATIENCE_SECONDS = 15.0
"""A trainer that was started at the same moment has not made its folder yet."""
LOCKED_PAUSE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class AlreadyDone:
    path: Path
    earlier: Run | Verdict


def watch(
    folder: str | Path,
    *,
    config: str | Path | None = None,
    once: bool = False,
    settle: float = 2.0,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Iterator[Run | Verdict | AlreadyDone | Failure]:
    """Yields for ever or, with `once`, until the folder holds nothing new.

    A file is read when it has not changed for `settle` seconds, and again whenever it changes.
    The options are `evaluate`'s; with any of `gate`'s rules, each checkpoint is gated.
    """
    checked = _options(config, options)
    checked.refuse_step_of_many()
    store = Store(checked.db, checked.evidence)
    store.check()
    _await_folder(Path(folder), 0 if once else FOLDER_PATIENCE_SECONDS)
    evaluation, was_latest = checked, False
    if isinstance(checked, GateOptions):
        was_latest, checked = is_latest(checked.baseline), settled(checked, store)
        evaluation = checked.evaluation(episodes=checked.budget)
    # One answer for the whole folder must be under the rules as they are at its end.
    named = [
        Path(value) for key, value in checked if key in NAMES and isinstance(value, str | Path)
    ]
    arrivals = Arrivals(Path(folder), settle, named if once else ())
    with open_pool(evaluation, progress) as pool:
        while True:
            busy = False
            for path in arrivals.ready():
                busy = True
                try:
                    yield _judge(
                        path, checked, store, pool, patient=not once, was_latest=was_latest
                    )
                except (BadInput, FileNotFoundError) as error:
                    if not path.exists():
                        log.warning("%s was removed before it could be read.", path)
                    elif isinstance(error, BadInput):
                        yield Failure(path, error)
                    else:
                        raise
            store.take_in(quiet=True)
            if busy:
                continue  # A file may have been replaced meanwhile.
            if once and not arrivals.expects_more:
                return
            time.sleep(max(0.05, min(settle / 2, 5)))


def _options(config: str | Path | None, options: dict[str, Any]) -> EvaluateOptions:
    rules = GateOptions.model_fields.keys() - EvaluateOptions.model_fields.keys()
    if config or rules & options.keys():
        return gate_options(Path(config) if config else None, with_fetched(options))
    return EvaluateOptions.checked(options, "Options")


def _await_folder(folder: Path, patience: float) -> None:
    deadline = time.monotonic() + patience
    if patience and not folder.exists():
        log.warning("Waiting up to %.0f s for %s to appear.", patience, folder)
    while not folder.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Name the one that the trainer writes to.")


def _history(prepared: PreparedAgent, store: Store, *, patient: bool) -> list[Run | Verdict]:
    checkpoint_id = prepared.agent.checkpoint.checkpoint_id
    try:
        return history(store, checkpoint_id)
    except StoreLocked as error:
        if not patient:
            raise
        log.warning("Waiting to learn what was evaluated before. %s", error)
    while True:
        time.sleep(LOCKED_PAUSE_SECONDS)
        with suppress(StoreLocked):
            return history(store, checkpoint_id)


def _judge(
    path: Path,
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
    *,
    patient: bool,
    was_latest: bool,
) -> Run | Verdict | AlreadyDone:
    """The file is read first, so that what is looked up is what would be played."""
    if isinstance(options, GateOptions):
        started = time.perf_counter()
        inputs = read_inputs(path, options, store, pool, was_latest=was_latest)
        for earlier in _history(inputs.candidate, store, patient=patient):
            if isinstance(earlier, Verdict) and inputs.gave(earlier, store):
                return AlreadyDone(path, earlier)
        return decide(inputs, store, started)
    prepared = prepare(path, options, store, pool)
    for earlier in _history(prepared, store, patient=patient):
        if isinstance(earlier, Run) and is_run_of(earlier, prepared):
            return AlreadyDone(path, earlier)
    return record(prepared, options.seeds, store)
