"""The score of a run: raw reward over whole games."""

from collections.abc import Sequence

import numpy as np

from evalsvc.analysis.scores.intervals import ratio_interval
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.reference_scores import REFERENCE_SCORES
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.spec.results.score import Score


def reference_scores(game: str | None) -> tuple[float, float] | None:
    """The random and the human score of an Atari game, where they are known."""
    return REFERENCE_SCORES.get(game or "")


def human_normalised(score: float, game: str | None) -> float | None:
    if (reference := reference_scores(game)) is None:
        return None
    random, human = reference
    return (score - random) / (human - random)


def summarise_scores(
    episodes: Sequence[EpisodeSummary],
    protocol: Protocol,
    score_range: tuple[float, float] | None = None,
) -> Score:
    game = protocol.atari.game if protocol.atari else None
    scores = np.array([episode.score for episode in episodes])
    distinct = np.array([episode.duplicate_of is None for episode in episodes])
    low, high = ratio_interval(scores, np.ones(len(scores)), distinct)
    return Score(
        mean=scores.mean(),
        ci_low=low,
        ci_high=high,
        median=np.median(scores),
        min=scores.min(),
        max=scores.max(),
        distinct_episodes=int(distinct.sum()),
        human_normalised=human_normalised(scores.mean(), game),
    )
