"""Ranks runs by their scores."""

from collections.abc import Sequence
from pathlib import Path

from evalsvc.analysis.scores.contrast import fresh_estimate, score_estimate
from evalsvc.comparison.alike import Opened
from evalsvc.comparison.pair import entry
from evalsvc.envs.starts import possible_episodes
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare, resume
from evalsvc.evaluation.reading import Describer
from evalsvc.evaluation.record import record
from evalsvc.evaluation.sources import (
    reading_for,
    share_a_spec,
)
from evalsvc.rollout.pool import Pool
from evalsvc.spec.atari import Pixels
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.spec.results.comparison import Ranking
from evalsvc.spec.results.run import Run
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput


def rank(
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
        reading = reading_for(
            source, options, best.protocol.env_id, share_a_spec(options, compared)
        )
        prepared = prepare(source, reading, store, pool)
        fresh = score_estimate(record(prepared, seeds, store))
        deterministic = prepared.deterministic
    else:
        try:
            playable = resume(best, options, store, pool)
            played, deterministic = episodes(playable, seeds), playable.deterministic
            play = PlaySettings(env=best.protocol.env_id, env_kwargs=best.protocol.env_kwargs)
            own_limit = Describer(options, pool)(play, Pixels()).step_limit
            fresh = fresh_estimate(best, played, options.score_range, own_limit)
        except BadInput as error:
            notes.append(f"The winner was not scored again, so its score is too high. {error}")
    notes += repeat_notes(best.protocol, deterministic)
    return Ranking(
        entries=tuple(entry(runs[index], options) for index in order),
        fresh_seed=first,
        fresh_episodes=len(seeds),
        fresh_score=fresh,
        notes=tuple(notes),
    )


def repeat_notes(protocol: Protocol, deterministic: bool) -> list[str]:
    """Says so where a winner's fresh seeds are not fresh."""
    if not (possible := possible_episodes(protocol, deterministic)):
        return []
    return [
        f"This protocol allows at most {possible} distinct episodes, so fresh seeds repeat "
        "those that chose the winner. Add --epsilon or sticky actions."
    ]
