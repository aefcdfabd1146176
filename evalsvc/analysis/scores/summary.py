"""The score of a run: raw reward over whole games, unless a cap cut them short."""

from collections.abc import Sequence

import numpy as np

from evalsvc.analysis.scores.intervals import Interval, mean_interval
from evalsvc.analysis.scores.ranges import USUAL_LAPSES, Range, known_range
from evalsvc.spec.episode import Doubles, Episode, Flags
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.reference_scores import REFERENCE_SCORES
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.spec.results.score import Score

FULL_ATARI_FRAMES = 108_000
PUBLISHED_ATARI_FRAMES = (18_000, 100_000)
"""The shorter games that define Nature's protocol and Dopamine's."""


def reference_scores(game: str | None) -> tuple[float, float] | None:
    """The random and the human score of an Atari game, where they are known."""
    return REFERENCE_SCORES.get(game or "")


def human_normalised(score: float, game: str | None) -> float | None:
    if (reference := reference_scores(game)) is None:
        return None
    random, human = reference
    return (score - random) / (human - random)


def is_cut_short(
    episode: Episode | EpisodeSummary, protocol: Protocol, own_limit: int | None
) -> bool:
    """Whether a cap ended it that is neither the game's `own_limit` nor a published protocol's."""
    if episode.end_reason != "truncated":
        return False
    if atari := protocol.atari:
        if atari.max_frames < FULL_ATARI_FRAMES and atari.max_frames not in PUBLISHED_ATARI_FRAMES:
            return True
        own_limit = -(-min(atari.max_frames, FULL_ATARI_FRAMES) // atari.frame_skip)
    return episode.steps == protocol.max_steps and (own_limit is None or episode.steps < own_limit)


def scores_of(episodes: Sequence[EpisodeSummary]) -> tuple[Doubles, Flags]:
    """Each episode's score, and whether it is the first with its trace."""
    distinct = [episode.duplicate_of is None for episode in episodes]
    return np.array([episode.score for episode in episodes]), np.array(distinct)


def score_interval(
    scores: Doubles, distinct: Flags, protocol: Protocol, score_range: Range | None
) -> Interval:
    # A stock game with one episode for all seeds is not random, so its range would say nothing.
    if distinct.sum() == 1 and not score_range:
        return None, None
    lapse = None if protocol.own_env else USUAL_LAPSES.get(protocol.env_id)
    return mean_interval(scores, distinct, known_range(protocol, score_range), lapse)


def summarise_scores(
    episodes: Sequence[EpisodeSummary], protocol: Protocol, score_range: Range | None = None
) -> Score:
    scores, distinct = scores_of(episodes)
    low, high = score_interval(scores, distinct, protocol, score_range)
    cut_short = sum(episode.cut_short for episode in episodes)
    game = protocol.atari.game if protocol.atari and not cut_short else None
    return Score(
        mean=scores.mean(),
        ci_low=low,
        ci_high=high,
        median=np.median(scores),
        min=scores.min(),
        max=scores.max(),
        distinct_episodes=int(distinct.sum()),
        human_normalised=human_normalised(scores.mean(), game),
        cut_short=cut_short,
        stated_range=score_range,
    )


def within_gate_bounds(score: Score, low: float | None, high: float | None) -> Score:
    """With each end of the interval that a gate's test gives instead."""
    update = {"gate_low": low, "gate_high": high}
    if score.ci_low is not None and score.ci_high is not None:
        update["ci_low"] = score.ci_low if low is None else low
        update["ci_high"] = score.ci_high if high is None else high
    return score.model_copy(update=update)
