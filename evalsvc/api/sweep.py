"""Evaluate checkpoints at each point of a grid of environment arguments."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.checkpoints.hub import fetched
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import Source
from evalsvc.evaluation.record import record
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.sweep import Sweep, SweepRow
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

MAX_POINTS = 1000


def sweep(
    sources: "Source | list[str | Path] | tuple[str | Path, ...]",
    grid: Mapping[str, Iterable[Any]],
    *,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Sweep:
    """Every point plays the same seeds, and is stored as a run. A bad one does not stop the rest.

    `grid` gives the values of each argument. The options are `evaluate`'s.
    """
    settings = EvaluateOptions.checked(options, "Options")
    if any(isinstance(one, str) or not isinstance(one, Iterable) for one in grid.values()):
        raise BadInput('Give a list of values for each argument, as in {"demand": [1, 2]}.')
    axes = [list(values) for values in grid.values()]
    if not axes or not 0 < math.prod(map(len, axes)) <= MAX_POINTS:
        raise BadInput(f"A grid has 1 to {MAX_POINTS:,} points. Give --grid KEY=V1,V2,...")
    if both := sorted(grid.keys() & settings.env_kwargs.keys()):
        raise BadInput(f"Both --grid and --env-kwarg set {both[0]}. Keep one.")
    points = [
        EvaluateOptions.checked(
            options | {"env_kwargs": settings.env_kwargs | dict(zip(grid, values, strict=True))},
            "The grid",
        )
        for values in product(*axes)
    ]
    agents: list[Any] = [*sources] if isinstance(sources, list | tuple) else [sources]
    if all(isinstance(one, str | Path) for one in agents):
        agents = list(find_checkpoints([Path(fetched(one)) for one in agents]))
    if len(agents) > 1:
        settings.refuse_step_of_many()
    store = Store(settings.db, settings.evidence)
    with open_pool(settings, progress) as pool:
        rows = [_row(agent, point, grid, store, pool) for agent in agents for point in points]
    if rows[0].error and len({row.error for row in rows}) == 1:
        raise BadInput(rows[0].error)
    return Sweep(rows=tuple(rows))


def _row(
    source: Source, options: EvaluateOptions, keys: Iterable[str], store: Store, pool: Pool
) -> SweepRow:
    point = {key: options.env_kwargs[key] for key in keys}
    try:
        run = record(prepare(source, options, store, pool), options.seeds, store)
    except BadInput as error:
        name = str(source) if isinstance(source, Path) else f"<{type(source).__name__}>"
        return SweepRow(checkpoint=name, point=point, error=str(error))
    return SweepRow(
        checkpoint=run.checkpoint.path,
        point=point,
        run_id=run.run_id,
        episodes=len(run.episodes),
        score=run.score,
        info=run.info,
    )
