"""Evaluate one checkpoint, or many."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsvc.checkpoints.hub import fetched
from evalsvc.evaluation.prepared import Source
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.api.notebook.evaluated_run import EvaluatedRun


@dataclass(frozen=True, slots=True)
class Failure:
    """A checkpoint that could not be evaluated."""

    path: Path
    error: BadInput

    @property
    def message(self) -> str:
        """The error, with the file's name if it lacks that."""
        return (
            str(self.error) if self.path.name in str(self.error) else f"{self.path}: {self.error}"
        )


def evaluate(
    path: Any, *, progress: Callable[[Progress], None] | None = None, **options: Any
) -> "EvaluatedRun":
    """Play a checkpoint file, a live SB3 model or a live `nn.Module`, and store the result.

    The options are those of `evalsvc evaluate`, by keyword: see `EvaluateOptions`.
    """
    from evalsvc.live.model import from_live_objects

    source, options = from_live_objects(path, options)
    settings = EvaluateOptions.checked(options, "Options")
    with open_pool(settings, progress) as pool:
        return _evaluate(fetched(source), settings, pool)


def evaluate_many(
    paths: Iterable[str | Path],
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Iterator["EvaluatedRun | Failure"]:
    """Evaluate files and folders in the order of their training steps, going on past bad ones."""
    settings, named = EvaluateOptions.checked(options, "Options"), list(paths)
    many = len(named) > 1 or any(map(os.path.isdir, named))
    with open_pool(settings, progress, many=many) as pool:
        from evalsvc.checkpoints.find import find_checkpoints  # while the workers start

        found = find_checkpoints([Path(fetched(path)) for path in named])
        if len(found) > 1:
            settings.refuse_step_of_many()
        from evalsvc.api.notebook.evaluated_run import EvaluatedRun
        from evalsvc.evaluation.series import evaluate_series
        from evalsvc.store.store import Store

        for path, outcome in evaluate_series(
            found, settings, Store(settings.db, settings.evidence), pool
        ):
            if isinstance(outcome, BadInput):
                yield Failure(path, outcome)
            else:
                yield EvaluatedRun.of(outcome, settings.db, settings.env_factory)


def _evaluate(source: Source, options: EvaluateOptions, pool: Pool) -> "EvaluatedRun":
    # Imported here, while the workers start.
    from evalsvc.api.notebook.evaluated_run import EvaluatedRun
    from evalsvc.evaluation.prepare import prepare
    from evalsvc.evaluation.record import record
    from evalsvc.store.store import Store

    store = Store(options.db, options.evidence)
    run = record(prepare(source, options, store, pool), options.seeds, store)
    return EvaluatedRun.of(run, options.db, options.env_factory)
