"""Adds to an episode the per-state columns that analysis derives."""

import numpy as np

from evalsvc.analysis.distributions import summarise
from evalsvc.analysis.returns import realised_returns, td_errors
from evalsvc.analysis.stalls import stalled_states
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import AnalysedEpisode, Episode, Floats
from evalsvc.spec.network import Head


def action_gaps(preferences: Floats) -> Floats:
    """The best less the second best, [T]; 0 where only one action is allowed."""
    top = np.sort(preferences, axis=1)[:, -2:]
    return np.asarray(np.where(np.isinf(top[:, 0]), 0, top[:, -1] - top[:, 0]))


def analyse(
    index: int, episode: Episode, facts: TrainingFacts, head: Head, tail: float | None = None
) -> AnalysedEpisode:
    returns, stalled = realised_returns(episode, facts, tail), stalled_states(episode)
    taken, known = episode.taken_distribution, not facts.unknown_output
    return AnalysedEpisode(
        index=index,
        episode=episode,
        mc_return=returns,
        stalled=stalled,
        in_gap=~np.isnan(returns + episode.value) & ~stalled & known,
        action_gap=action_gaps(episode.allowed_preferences),
        td_error=td_errors(episode, facts) if known else np.full(episode.steps, np.nan),
        return_summary=None if taken is None else summarise(taken, head),
    )
