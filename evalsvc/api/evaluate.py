"""Evaluate one checkpoint, or many."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsvc.api.evaluator import Evaluator, Progress
from evalsvc.api.subject import Source
from evalsvc.spec.errors import BadInput
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.run import Run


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
    path: Source, *, progress: Callable[[Progress], None] | None = None, **options: Any
) -> Run:
    """Play a checkpoint file or a live `nn.Module`, and store the result.

    The options are those of `evalsvc evaluate`, by keyword: see `EvaluateOptions`.
    """
    with Evaluator(EvaluateOptions.checked(options, "Options"), progress) as evaluator:
        return _evaluate(evaluator, path)


def evaluate_many(
    paths: Iterable[str | Path],
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Iterator[Run | Failure]:
    """Evaluate files and folders in the order of their training steps, going on past bad ones."""
    with Evaluator(EvaluateOptions.checked(options, "Options"), progress) as evaluator:
        from evalsvc.checkpoints.find import find_checkpoints  # while the workers start

        for path in find_checkpoints([Path(path) for path in paths]):
            try:
                yield _evaluate(evaluator, path)
            except BadInput as error:
                yield Failure(path, error)


def _evaluate(evaluator: Evaluator, source: Source) -> Run:
    return evaluator.record(evaluator.prepare(source), evaluator.options.seeds)
