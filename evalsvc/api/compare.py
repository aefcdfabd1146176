"""Compare checkpoints and runs: a pair, the best of many, or groups."""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from evalsvc.analysis.scores.contrast import fresh_estimate, score_estimate
from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.checkpoints.hub import fetched
from evalsvc.comparison.groups import compare_groups
from evalsvc.comparison.pair import compare_pair, entry
from evalsvc.envs.catalog import import_watched
from evalsvc.envs.data_files import were_edited
from evalsvc.envs.starts import possible_episodes
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare, resume
from evalsvc.evaluation.reading import Describer
from evalsvc.evaluation.record import record
from evalsvc.evaluation.repeat import actions_still_hold
from evalsvc.evaluation.sources import (
    reading_for,
    refuse_other_data,
    refuse_unlike,
    refuse_wrong_export,
    run_or_path,
)
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.spec.atari import Pixels
from evalsvc.spec.env_kwargs import check_plain
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import ENV_IDENTITY, PlaySettings, Protocol
from evalsvc.spec.results.comparison import Comparison, Ranking
from evalsvc.spec.results.run import Run
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import code_name

Names = Iterable[str | Path | Callable[..., Any]]
Opened = SavedRun | Path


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
            first, second = _alike_runs(compared, settings, store, pool)
            found = compare_pair(first, second, settings, pool)
        else:
            saved = _alike_runs(compared, settings, store, pool)
            found = _ranking(compared, [one.run for one in saved], settings, store, pool)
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
    return [_alike_runs([one], options, store, pool)[0].run for one in compared]


def _alike_runs(
    compared: Sequence[Opened], options: EvaluateOptions, store: Store, pool: Pool
) -> list[SavedRun]:
    """Each as a run. One under another protocol is refused before it plays."""
    seen: list[tuple[str, Protocol]] = []
    stored = [one for one in compared if isinstance(one, SavedRun)]

    def admit(name: str, protocol: Protocol) -> None:
        seen.append((name, protocol))
        refuse_unlike(
            (seen[0][0], name), seen[0][1], protocol, ignore=() if stored else ENV_IDENTITY
        )

    for one in stored:
        refuse_wrong_export(one.run)
        admit(f"run {one.run.run_id}", one.run.protocol)
    saved = []
    for source in compared:
        if isinstance(source, Path):
            env = seen[0][1].env_id if seen else None
            prepared = prepare(source, reading_for(source, options, env), store, pool)
            admit(prepared.name, prepared.protocol)
            source = SavedRun(record(prepared, options.seeds, store), store)
        saved.append(source)
    has_env = options.env_factory or options.env_module or len(stored) < len(compared)
    for one in stored:
        if has_env:
            _refuse_outdated(one, options)
        else:
            refuse_other_data(stored[0].run, one.run)
    return saved


def _refuse_outdated(saved: SavedRun, options: EvaluateOptions) -> None:
    """The user's environment can change where no hash looks, so a run of it is replayed."""
    run, factory = saved.run, options.env_factory
    named_alike = run.protocol.env_factory == (code_name(factory) if factory else None)
    if not (run.protocol.own_env and named_alike) or run.reproducible is False:
        return
    check_plain(run.protocol.env_kwargs, f"Run {run.run_id}", options.env_kwargs)
    if options.env_module:
        import_watched(options.env_module)
    if not actions_still_hold(saved, factory, every=were_edited(run.data_files)):
        raise BadInput(
            f"The environment no longer plays the episodes of run {run.run_id}, so its score is "
            f"of another task. Name its checkpoint instead: {run.checkpoint.path}"
        )


def _grouped(runs: Sequence[Run], key: str) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if (label := run.label(key)) is None:
            raise BadInput(f"{run.checkpoint.path} does not name its {key}. Use --group.")
        groups.setdefault(label, []).append(run)
    return groups


def _ranking(
    compared: Sequence[Opened],
    runs: Sequence[Run],
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
) -> Ranking:
    """The best of many noisy scores is partly luck, so the winner plays again on unused seeds."""
    order = sorted(range(len(runs)), key=lambda index: -runs[index].score.mean)
    source, best = compared[order[0]], runs[order[0]]
    first = 1 + max(episode.seed for run in runs for episode in run.episodes)
    seeds = range(first, first + max(len(best.episodes), options.episodes))
    fresh, notes, deterministic = None, [], False
    if isinstance(source, Path):
        reading = reading_for(source, options, best.protocol.env_id)
        prepared = prepare(source, reading, store, pool)
        fresh, deterministic = (
            score_estimate(record(prepared, seeds, store)),
            prepared.deterministic,
        )
    else:
        try:
            playable = resume(best, options, store, pool)
            played, deterministic = episodes(playable, seeds), playable.deterministic
            play = PlaySettings(env=best.protocol.env_id, env_kwargs=best.protocol.env_kwargs)
            own_limit = Describer(options, pool)(play, Pixels()).step_limit
            fresh = fresh_estimate(best, played, options.score_range, own_limit)
        except BadInput as error:
            notes.append(f"The winner was not scored again, so its score is too high. {error}")
    if possible := possible_episodes(best.protocol, deterministic):
        notes.append(
            f"This protocol allows at most {possible} distinct episodes, so fresh seeds repeat "
            "those that chose the winner. Add --epsilon or sticky actions."
        )
    return Ranking(
        entries=tuple(entry(runs[index], options) for index in order),
        fresh_seed=first,
        fresh_episodes=len(seeds),
        fresh_score=fresh,
        notes=tuple(notes),
    )
