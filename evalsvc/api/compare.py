"""Compare checkpoints and runs: a pair, the best of many, or groups."""

import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsvc.analysis.contrast import mean_estimate, score_estimate
from evalsvc.api.compare_groups import compare_groups
from evalsvc.api.compare_pair import compare_pair, entry
from evalsvc.api.evaluator import Evaluator, Progress
from evalsvc.api.saved_run import SavedRun
from evalsvc.api.score_gate import possible_episodes
from evalsvc.api.sides import open_side, reading_for, refuse_unlike
from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.spec.comparison import Comparison, Ranking
from evalsvc.spec.errors import BadInput
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.run import Run
from evalsvc.store.store import Store

Names = Iterable[str | Path]
Opened = SavedRun | Path


def compare(
    sources: Names = (),
    *,
    groups: Mapping[str, Names] | None = None,
    by_algorithm: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Comparison:
    """Two sources are a pair; more are ranked; `groups` or `by_algorithm` aggregates.

    A source is a checkpoint, a folder of them, a stored run, an evidence file or a glob pattern.
    Checkpoints are evaluated with the options of `evalsvc evaluate`.
    """
    settings = EvaluateOptions.checked(options, "Options")
    store = Store(settings.db, settings.evidence)
    sides = _open_all(sources, store)
    grouped = {name: _open_all(members, store) for name, members in (groups or {}).items()}
    if grouped and (sides or by_algorithm):
        raise BadInput("With --group, put every checkpoint or run in a group, and leave out --by.")
    if not all(grouped.values()) or not (grouped or len(sides) >= 2):
        raise BadInput("Give two or more checkpoints or runs, or groups: --group NAME=SOURCE.")
    with Evaluator(_on_the_same_seeds(settings, sides), progress) as evaluator:
        if grouped:
            return compare_groups({name: _runs(evaluator, own) for name, own in grouped.items()})
        if by_algorithm:
            return compare_groups(_by_algorithm(_runs(evaluator, sides)))
        saved = _alike_runs(evaluator, sides)
        if len(saved) == 2:
            return compare_pair(evaluator, *saved)
        return _ranking(evaluator, sides, [side.run for side in saved])


def _open_all(names: Names, store: Store) -> list[Opened]:
    opened: list[Opened] = []
    for name in [names] if isinstance(names, str | Path) else names:
        matches = [] if Path(name).exists() else sorted(glob.glob(str(name)))  # noqa: PTH207
        for side in (open_side(match, store) for match in matches or [str(name)]):
            opened += find_checkpoints([side]) if isinstance(side, Path) else [side]
    return opened


def _on_the_same_seeds(options: EvaluateOptions, sides: Sequence[Opened]) -> EvaluateOptions:
    """Unless told otherwise, checkpoints play the seeds of the first run among them."""
    for side in sides:
        if isinstance(side, SavedRun):
            like = {"seed": side.run.seed, "episodes": len(side.run.episodes)}
            return options.model_copy(
                update=like | options.model_dump(include=options.model_fields_set & like.keys())
            )
    return options


def _runs(evaluator: Evaluator, sides: Sequence[Opened]) -> list[Run]:
    return [_alike_runs(evaluator, [side])[0].run for side in sides]


def _alike_runs(evaluator: Evaluator, sides: Sequence[Opened]) -> list[SavedRun]:
    """Every side as a run. One under another protocol is refused before it plays."""
    seen: list[tuple[str, Protocol]] = []

    def admit(name: str, protocol: Protocol) -> None:
        seen.append((name, protocol))
        refuse_unlike((seen[0][0], name), seen[0][1], protocol)

    for side in sides:
        if isinstance(side, SavedRun):
            admit(f"run {side.run.run_id}", side.run.protocol)
    saved = []
    for side in sides:
        if isinstance(side, Path):
            env = seen[0][1].env_id if seen else None
            subject = evaluator.prepare(side, reading_for(side, evaluator.options, env))
            admit(subject.name, subject.protocol)
            side = SavedRun(evaluator.record(subject, evaluator.options.seeds), evaluator.store)
        saved.append(side)
    return saved


def _by_algorithm(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = {}
    for run in runs:
        if run.checkpoint.algorithm is None:
            raise BadInput(f"{run.checkpoint.path} does not name its algorithm. Use --group.")
        groups.setdefault(run.checkpoint.algorithm, []).append(run)
    return groups


def _ranking(evaluator: Evaluator, sides: Sequence[Opened], runs: Sequence[Run]) -> Ranking:
    """The best of many noisy scores is partly luck, so the winner plays again on unused seeds."""
    order = sorted(range(len(runs)), key=lambda index: -runs[index].score.mean)
    source, best = sides[order[0]], runs[order[0]]
    first = 1 + max(episode.seed for run in runs for episode in run.episodes)
    seeds = range(first, first + max(len(best.episodes), evaluator.options.episodes))
    fresh, notes = None, []
    if isinstance(source, Path):
        reading = reading_for(source, evaluator.options, best.protocol.env_id)
        fresh = score_estimate(evaluator.record(evaluator.prepare(source, reading), seeds).score)
    else:
        try:
            episodes = evaluator.episodes(evaluator.resume(best), seeds)
            scores, traces = zip(*((one.score, one.trace_sha256) for one in episodes), strict=True)
            fresh = mean_estimate(scores, traces)
        except BadInput as error:
            notes.append(f"The winner was not scored again, so its score is too high. {error}")
    if possible := possible_episodes(best.protocol):
        notes.append(
            f"This protocol allows at most {possible} distinct episodes, so fresh seeds repeat "
            "those that chose the winner. Add --epsilon or sticky actions."
        )
    return Ranking(
        entries=tuple(entry(runs[index]) for index in order),
        fresh_seed=first,
        fresh_episodes=len(seeds),
        fresh_score=fresh,
        notes=tuple(notes),
    )
