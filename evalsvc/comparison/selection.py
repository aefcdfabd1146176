"""Picks the best of many checkpoints: a race on common seeds, then the winner on fresh ones."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from evalsvc.analysis.scores.summary import is_cut_short
from evalsvc.comparison.halving import Outcomes, race
from evalsvc.comparison.ranking import repeat_notes
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import Playable
from evalsvc.evaluation.record import record
from evalsvc.evaluation.reuse import is_reproducible
from evalsvc.evaluation.sources import refuse_unlike
from evalsvc.rollout.pool import Pool
from evalsvc.spec.options import MAX_EPISODES, EvaluateOptions
from evalsvc.spec.results.selection import Contestant, Selection
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

MODELS_ON_A_GPU = 2


def select_best(
    paths: Sequence[Path], options: EvaluateOptions, store: Store, pool: Pool
) -> Selection:
    failures: dict[str, str] = {}
    playables, copies = _prepared(paths, options, store, pool, failures)
    first = options.seed + MAX_EPISODES  # beyond the winner's seeds, however many those are

    def outcomes(index: int, count: int) -> Outcomes | None:
        playable, seeds = playables[index], range(first, first + count)
        try:
            played = [(one.score, one.steps) for one in episodes(playable, seeds)]
            is_reproducible(playable, seeds)  # or the next command could reuse them
        except BadInput as error:
            failures[playable.name] = str(error)
            return None
        return Outcomes(*np.array(played).T)

    def play_to(indices: Sequence[int], count: int) -> dict[int, Outcomes]:
        """Several at once, so that one's last episodes leave no core idle."""
        on_gpu = any(one.engine.device == "cuda" for one in playables)
        threads = ThreadPoolExecutor(MODELS_ON_A_GPU if on_gpu else 2 * pool.workers)
        try:
            found = list(threads.map(outcomes, indices, [count] * len(indices)))
        finally:  # after Ctrl-C, closing the pool ends those in play
            threads.shutdown(wait=False, cancel_futures=True)
        return {index: one for index, one in zip(indices, found, strict=True) if one}

    result = race(play_to, len(playables), options.episodes) if playables else None
    if result is None or not result.ranking:
        name, cause = next(iter(sorted(failures.items())))
        raise BadInput(f"None of the {len(paths)} checkpoints could play. {name}: {cause}")
    best, *others = result.ranking
    winner = prepare(playables[best].name, options, store, pool)
    if winner.model != playables[best].model:
        raise BadInput(f"{winner.name} was replaced during the race. Run it again.")
    run = record(winner, options.seeds, store)
    tied = [playables[other].name for other in others if result.is_tied(other)]
    costs = [*(one.costs for one in (*playables, winner)), *winner.costs.unscored]

    def cut_short(playable: Playable, count: int) -> int:
        played = episodes(playable, range(first, first + count))
        return sum(is_cut_short(one, playable.protocol, winner.env.step_limit) for one in played)

    return Selection(
        winner=winner.name,
        run_id=run.run_id,
        score=run.score,
        tied=tuple(name for one in (winner.name, *tied) for name in (one, *copies[one]))[1:],
        episodes_played=sum(one.episodes_played for one in costs),
        steps_played=sum(one.steps_played for one in costs),
        race=tuple(
            Contestant(
                path=playables[index].name,
                episodes=len(result.outcomes[index].scores),
                score_mean=result.outcomes[index].scores.mean(),
                cut_short=cut_short(playables[index], len(result.outcomes[index].scores)),
            )
            for index in result.ranking
            if index in result.outcomes
        ),
        failures=dict(sorted(failures.items())),
        notes=tuple(repeat_notes(winner.protocol, winner.deterministic)),
    )


def _prepared(
    paths: Sequence[Path],
    options: EvaluateOptions,
    store: Store,
    pool: Pool,
    failures: dict[str, str],
) -> tuple[list[Playable], dict[str, list[str]]]:
    """Each distinct model once, without its weights; and by its name, the files that repeat it."""
    distinct: dict[object, Playable] = {}
    copies: dict[str, list[str]] = {}
    for path in paths:
        try:
            playable = prepare(path, options, store, pool).without_checkpoint()
        except BadInput as error:
            failures[str(path)] = str(error)
            continue
        model = playable.name if playable.model.kind == "function" else playable.model.sha256
        known = distinct.setdefault((model, playable.protocol.digest()), playable)
        first = next(iter(distinct.values()))
        refuse_unlike((first.name, playable.name), first.protocol, playable.protocol)
        copies.setdefault(known.name, []).extend([playable.name] * (known is not playable))
    return list(distinct.values()), copies
