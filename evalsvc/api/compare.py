"""Compare checkpoints and runs: a pair, the best of many, or groups."""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.checkpoints.hub import fetched
from evalsvc.comparison.alike import Opened, alike_runs
from evalsvc.comparison.groups import compare_groups
from evalsvc.comparison.pair import compare_pair
from evalsvc.comparison.ranking import rank
from evalsvc.evaluation.sources import (
    run_or_path,
)
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.comparison import Comparison
from evalsvc.spec.results.run import Run
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

Names = Iterable[str | Path | Callable[..., Any]]


def compare(
    sources: Names = (),
    *,
    groups: Mapping[str, Names] | None = None,
    by: str | None = None,
    by_algorithm: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Comparison:
    """Two sources are a pair; more are ranked; `groups` or `by` aggregates.

    A source is a checkpoint, a folder of them, a stored run, an evidence file or a glob pattern.
    `by` is a tag's key or `algorithm`.
    Checkpoints are evaluated with the options of `evalsvc evaluate`.
    """
    settings = EvaluateOptions.checked(options, "Options")
    settings.refuse_step_of_many()
    by = "algorithm" if by_algorithm else by
    store = Store(settings.db, settings.evidence)
    compared = _open_all(sources, store)
    grouped = {name: _open_all(members, store) for name, members in (groups or {}).items()}
    if grouped and (compared or by):
        raise BadInput("With --group, put every checkpoint or run in a group, and leave out --by.")
    if not all(grouped.values()) or not (grouped or len(compared) >= 2):
        raise BadInput("Give two or more checkpoints or runs, or groups: --group NAME=SOURCE.")
    is_pair = len(compared) == 2 and not by
    notes = [
        f"A gate stopped run {one.run.run_id} early, so its mean is biased"
        f"{'' if is_pair else ' and it is left out'}. Evaluate {one.run.checkpoint.path}."
        for one in chain(compared, *grouped.values())
        if isinstance(one, SavedRun) and one.run.stopped_early
    ]
    if not is_pair:
        compared, grouped = (
            _in_full(compared),
            {name: _in_full(own) for name, own in grouped.items()},
        )
        if not all(grouped.values()) or not (grouped or len(compared) >= 2):
            raise BadInput(f"Too few runs are left to compare. {' '.join(notes[:3])}")
    settings = _on_the_same_seeds(settings, _in_full(compared))
    found: Comparison
    with open_pool(settings, progress) as pool:
        if grouped:
            runs = {name: _runs(own, settings, store, pool) for name, own in grouped.items()}
            found = compare_groups(runs)
        elif by:
            found = compare_groups(_grouped(_runs(compared, settings, store, pool), by))
        elif is_pair:
            first, second = alike_runs(compared, settings, store, pool)
            found = compare_pair(first, second, settings, pool)
        else:
            saved = alike_runs(compared, settings, store, pool)
            found = rank(compared, [one.run for one in saved], settings, store, pool)
    return found.model_copy(update={"notes": (*found.notes, *notes)})


def _in_full(compared: Sequence[Opened]) -> list[Opened]:
    return [one for one in compared if isinstance(one, Path) or not one.run.stopped_early]


def _open_all(names: Names, store: Store) -> list[Opened]:
    opened: list[Opened] = []
    for name in map(fetched, [names] if isinstance(names, str | Path) else names):
        matches = [] if Path(str(name)).exists() else sorted(glob.glob(str(name)))  # noqa: PTH207
        for one in (run_or_path(match, store) for match in matches or [str(name)]):
            opened += find_checkpoints([one]) if isinstance(one, Path) else [one]
    return opened


def _on_the_same_seeds(options: EvaluateOptions, compared: Sequence[Opened]) -> EvaluateOptions:
    """Unless told otherwise, checkpoints play the seeds of the first run among them."""
    for one in compared:
        if isinstance(one, SavedRun):
            like = {"seed": one.run.seed, "episodes": len(one.run.episodes)}
            return options.model_copy(
                update=like | options.model_dump(include=options.model_fields_set & like.keys())
            )
    return options


def _runs(
    compared: Sequence[Opened], options: EvaluateOptions, store: Store, pool: Pool
) -> list[Run]:
    return [alike_runs([one], options, store, pool)[0].run for one in compared]


def _grouped(runs: Sequence[Run], key: str) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if (label := run.label(key)) is None:
            raise BadInput(f"{run.checkpoint.path} does not name its {key}. Use --group.")
        groups.setdefault(label, []).append(run)
    return groups
