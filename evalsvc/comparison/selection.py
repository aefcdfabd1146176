"""Picks the best of many checkpoints: a race on common seeds, then the winner on fresh ones."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from evalsvc.analysis.scores.summary import is_cut_short
from evalsvc.comparison.halving import FEWEST_EPISODES, Outcomes, race
from evalsvc.comparison.ranking import repeat_notes
from evalsvc.evaluation.play import episodes, play
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import Playable
from evalsvc.evaluation.reading import Describer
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
    copies: dict[str, list[str]] = {}
    playables: list[Playable] = []
    begun: dict[int, Future[None]] = {}
    first = options.seed + MAX_EPISODES  # beyond the winner's seeds, however many those are
    describe = Describer(options, pool)

    def outcomes(index: int, count: int) -> Outcomes | None:
        playable, seeds = playables[index], range(first, first + count)
        try:
            if index in begun:
                begun[index].result()
            played = [(one.score, one.steps) for one in episodes(playable, seeds)]
            is_reproducible(playable, seeds)  # or the next command could reuse them
        except BadInput as error:
            failures[playable.name] = str(error)
            return None
        return Outcomes(*np.array(played).T)

    def play_to(indices: Sequence[int], count: int) -> dict[int, Outcomes]:
        """Several at once, so that one's last episodes leave no core idle."""
        on_gpu = any(one.engine.device == "cuda" for one in playables)
        with _threads(MODELS_ON_A_GPU if on_gpu else 2 * pool.workers) as threads:
            found = list(threads.map(outcomes, indices, [count] * len(indices)))
        return {index: one for index, one in zip(indices, found, strict=True) if one}

    prepared = partial(prepare, options=options, store=store, pool=pool, describe=describe)
    with _threads(2 * pool.workers) as early:
        # Any race plays these seeds, so they need not wait for the last checkpoint to be read.
        certain = range(first, first + FEWEST_EPISODES)
        for playable in _distinct(paths, prepared, failures, copies):
            playables.append(playable)
            if len(playables) > 1 and playable.engine.device != "cuda":
                begun[len(playables) - 1] = early.submit(play, playable, certain)
        result = race(play_to, len(playables), options.episodes) if playables else None
    if result is None or not result.ranking:
        name, cause = next(iter(sorted(failures.items())))
        raise BadInput(f"None of the {len(paths)} checkpoints could play. {name}: {cause}")
    best, *others = result.ranking
    winner = prepared(playables[best].name)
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


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    finally:  # after Ctrl-C, closing the pool ends those in play
        threads.shutdown(wait=False, cancel_futures=True)


def _distinct(
    paths: Sequence[Path],
    prepared: Callable[[Path], Playable],
    failures: dict[str, str],
    copies: dict[str, list[str]],
) -> Iterator[Playable]:
    """Each model once, without its weights. The files that repeat it go into `copies`."""
    distinct: dict[object, Playable] = {}
    for path in paths:
        try:
            playable = prepared(path).without_checkpoint()
        except BadInput as error:
            failures[str(path)] = str(error)
            continue
        model = playable.name if playable.model.kind == "function" else playable.model.sha256
        known = distinct.setdefault((model, playable.protocol.digest()), playable)
        first = next(iter(distinct.values()))
        refuse_unlike((first.name, playable.name), first.protocol, playable.protocol)
        if known is playable:
            copies[known.name] = []
            yield playable
        else:
            copies[known.name].append(playable.name)
