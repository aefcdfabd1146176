"""Follow a training run: evaluate or gate each checkpoint once."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from evalsvc.api.arrivals import Arrivals
from evalsvc.api.evaluate import Failure
from evalsvc.checkpoints.reading import spec_beside
from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.gating.run import gate_command, run_gate, settled
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.gate import GateOptions, gate_options
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.errors import StoreLocked
from evalsvc.store.history import Earlier, history
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import file_sha256

log = logging.getLogger("evalsvc")

FOLDER_PATIENCE_SECONDS = 15.0
"""A trainer that was started at the same moment has not made its folder yet."""
LOCKED_PAUSE_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class AlreadyDone:
    path: Path
    earlier: Earlier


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
    store = Store(checked.db, checked.evidence)
    store.check()
    _await_folder(Path(folder), 0 if once else FOLDER_PATIENCE_SECONDS)
    done = _history(store, patient=not once)
    evaluation = checked
    if isinstance(checked, GateOptions):
        checked = settled(checked, store)
        evaluation = checked.evaluation(episodes=checked.budget)
    arrivals = Arrivals(Path(folder), settle)
    with open_pool(evaluation, progress) as pool:
        while True:
            for path in arrivals.ready():
                try:
                    yield _judge(path, checked, done, store, pool)
                except (BadInput, FileNotFoundError) as error:
                    if not path.exists():
                        log.warning("%s was removed before it could be read.", path)
                    elif isinstance(error, BadInput):
                        yield Failure(path, error)
                    else:
                        raise
            store.take_in(quiet=True)
            if once and not arrivals.expects_more:
                return
            time.sleep(max(0.05, min(settle / 2, 5)))


def _options(config: str | Path | None, options: dict[str, Any]) -> EvaluateOptions:
    rules = GateOptions.model_fields.keys() - EvaluateOptions.model_fields.keys()
    if config or rules & options.keys():
        return gate_options(Path(config) if config else None, options)
    return EvaluateOptions.checked(options, "Options")


def _await_folder(folder: Path, patience: float) -> None:
    deadline = time.monotonic() + patience
    if patience and not folder.exists():
        log.warning("Waiting up to %.0f s for %s to appear.", patience, folder)
    while not folder.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Name the one that the trainer writes to.")


def _history(store: Store, *, patient: bool) -> list[Earlier]:
    try:
        return history(store)
    except StoreLocked as error:
        if not patient:
            raise
        log.warning("Waiting to learn what was evaluated before. %s", error)
    while True:
        time.sleep(LOCKED_PAUSE_SECONDS)
        with suppress(StoreLocked):
            return history(store)


def _judge(
    path: Path, options: EvaluateOptions, done: list[Earlier], store: Store, pool: Pool
) -> Run | Verdict | AlreadyDone:
    if earlier := _same_work(path, options, done):
        return AlreadyDone(path, earlier)
    result: Run | Verdict
    if isinstance(options, GateOptions):
        result = run_gate(path, options, store, pool)
    else:
        result = record(prepare(path, options, store, pool), options.seeds, store)
    done.append(Earlier.of(result))
    return result


def _same_work(path: Path, options: EvaluateOptions, done: list[Earlier]) -> Earlier | None:
    """The same bytes under the same options, since the files that those name last changed."""
    try:
        checkpoint_id = file_sha256(path)
    except OSError:
        return None  # Reading it will say why.
    own_spec = spec_beside(path)
    named = [own_spec, *(value for name, value in options if name not in ("db", "evidence"))]
    files = [Path(value) for value in named if isinstance(value, str | Path)]
    edited = max((file.stat().st_mtime for file in files if file.is_file()), default=0)
    for earlier in reversed(done):
        if (
            earlier.checkpoint_id == checkpoint_id
            and earlier.command == _command(earlier.path, options)
            and earlier.created_at >= datetime.fromtimestamp(edited, UTC)
            and (own_spec is None or Path(earlier.path).name == path.name)
        ):
            return earlier
    return None


def _command(checkpoint: str, options: EvaluateOptions) -> str:
    if isinstance(options, GateOptions):
        return gate_command(checkpoint, options)
    return evaluate_command(checkpoint, options, options.seeds)
