"""Pick the best checkpoint of a training run."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Progress
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.selection import Selection


def select(
    paths: str | Path | Iterable[str | Path],
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Selection:
    """Race the checkpoints in files and folders, then evaluate the winner on fresh seeds.

    The options are those of `evaluate`. Only the winner's run is stored.
    """
    settings = EvaluateOptions.checked(options, "Options")
    settings.refuse_step_of_many()
    with open_pool(settings, progress, many=True) as pool:
        # Imported here, while the workers start.
        from evalsvc.checkpoints.find import find_checkpoints
        from evalsvc.checkpoints.hub import fetched
        from evalsvc.comparison.selection import select_best
        from evalsvc.store.store import Store

        named = [paths] if isinstance(paths, str | Path) else paths
        found = find_checkpoints([Path(fetched(path)) for path in named])
        return select_best(found, settings, Store(settings.db, settings.evidence), pool)
