"""Realised returns in the units that the agent was trained in."""

import math
from itertools import accumulate, pairwise

import numpy as np

from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import Doubles, Episode, Flags

TAIL_TOLERANCE = 0.01
"""The most discounted weight that a cap may hide from a state whose return is kept."""


def discounted_returns(rewards: Doubles, gamma: float) -> Doubles:
    """G_t = r_t + gamma G_(t+1), over one unbroken stretch."""
    backwards = accumulate(rewards[::-1].tolist(), lambda later, reward: reward + gamma * later)
    return np.fromiter(backwards, np.float64, len(rewards))[::-1]


def hidden_tail_steps(gamma: float) -> float:
    """How many states before a cap lack too much of their return."""
    if gamma in (0, 1):
        return math.inf if gamma else 0
    return math.ceil(math.log(TAIL_TOLERANCE) / math.log(gamma))


def missing_facts(episode: Episode, facts: TrainingFacts) -> list[str]:
    """The facts of training that nobody has stated and that would change this episode's returns."""
    missing = ["gamma"] * (facts.gamma is None)
    if facts.reward_clip is None and (episode.rewards != np.sign(episode.rewards)).any():
        missing.append("reward_clip")
    if facts.life_loss_terminal is None and (episode.life_lost & ~_game_over(episode)).any():
        missing.append("life_loss_terminal")
    return missing


def training_rewards(episode: Episode, facts: TrainingFacts) -> Doubles:
    """NGU's one Q also predicts the intrinsic reward. Agent57 has a second Q for that."""
    rewards = _clipped(episode, facts)
    if facts.beta and episode.intrinsic_reward is not None and episode.intrinsic_q is None:
        return rewards + facts.beta * episode.intrinsic_reward.astype(np.float64)
    return rewards


def _clipped(episode: Episode, facts: TrainingFacts) -> Doubles:
    if facts.reward_clip == "sign":
        return np.sign(episode.rewards)
    limit = 1 if facts.reward_clip else facts.reward_limit
    return episode.rewards.clip(-limit, limit) if limit else episode.rewards


def terminals(episode: Episode, facts: TrainingFacts) -> Flags:
    """The steps after which training counted no more value."""
    over = _game_over(episode)
    return over | episode.life_lost if facts.life_loss_terminal else over


def realised_returns(episode: Episode, facts: TrainingFacts, tail: float | None = None) -> Doubles:
    """[T]; NaN where a cap hides the tail, and throughout where a fact is missing.

    `tail` is the return from the state at which the cap came, where that was played out.
    """
    returns = np.full(episode.steps, np.nan)
    if facts.gamma is None or missing_facts(episode, facts):
        return returns
    rewards = training_rewards(episode, facts)
    edges = [0, *(np.flatnonzero(terminals(episode, facts)) + 1).tolist()]
    for start, stop in pairwise([*edges, episode.steps]):
        returns[start:stop] = discounted_returns(rewards[start:stop], facts.gamma)
    if tail is None:
        returns[int(max(edges[-1], episode.steps - hidden_tail_steps(facts.gamma))) :] = np.nan
    else:
        returns[edges[-1] :] += tail * facts.gamma ** np.arange(episode.steps - edges[-1], 0, -1)
    return returns


def needs_tail(episode: Episode, facts: TrainingFacts) -> bool:
    """Whether a cap hides the return of every state, and playing on would show them."""
    if (
        episode.end_reason == "terminated"
        or facts.gamma in (None, 1)
        or missing_facts(episode, facts)
    ):
        return False
    return bool(np.isnan(realised_returns(episode, facts)).all())


def tail_return(episode: Episode, longer: Episode, facts: TrainingFacts) -> float | None:
    """The return after `episode`'s cap, from the same episode played on; None if that is not it."""
    steps = episode.steps
    if longer.steps <= steps or facts.gamma is None or missing_facts(longer, facts):
        return None
    same = np.array_equal(longer.rewards[:steps], episode.rewards)
    if not (same and np.array_equal(longer.actions[:steps], episode.actions)):
        return None
    ends = np.flatnonzero(terminals(longer, facts)[steps:])
    if not len(ends) and longer.steps - steps < hidden_tail_steps(facts.gamma):
        return None
    rewards = training_rewards(longer, facts)[steps:]
    return float(discounted_returns(rewards[: ends[0] + 1 if len(ends) else None], facts.gamma)[0])


def td_errors(episode: Episode, facts: TrainingFacts) -> Doubles:
    """r + gamma max Q(s') - Q(s, a), or the same of V; NaN at a cap and where a fact is missing."""
    if facts.gamma is None or missing_facts(episode, facts):
        return np.full(episode.steps, np.nan)
    future = facts.gamma * np.concatenate([episode.best_return[1:], [np.nan]])
    future[terminals(episode, facts)] = 0
    return np.asarray(training_rewards(episode, facts) + future - episode.predicted_return)


def _game_over(episode: Episode) -> Flags:
    over = np.zeros(episode.steps, np.bool_)
    over[-1] = episode.end_reason == "terminated"
    return over
