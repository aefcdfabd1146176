"""Seeded random play: the score to beat, and states that depend on no checkpoint."""

import itertools
from collections.abc import Iterator

import numpy as np

from evalsvc.analysis.scores.summary import reference_scores
from evalsvc.envs.game import Game
from evalsvc.envs.global_random import keeping_global_generators
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.spec.results.score import Score
from evalsvc.spec.signature import Arrays, rows_within, stack
from evalsvc.system.user_code import prints_to_stderr

FIXED_STATES, FIXED_BYTES, STATE_EVERY = 2048, 64 << 20, 4
FEWEST_EPISODES, MOST_EPISODES = 5, 30
CLEAR_ERRORS = 6
CHEAP_STEPS, STEPS, STEPS_ON_REQUEST = 800, 5_000, 100_000
PUBLISHED_FRAMES = 18_000
"""The cap under which Atari's random scores were measured."""


@prints_to_stderr()
@keeping_global_generators()
def fixed_states(prepared: PreparedAgent) -> Arrays:
    """An agent with a memory sees each as if it were an episode's first."""
    game, state_bytes = _game(prepared), prepared.rollout.signature.state_bytes
    count = rows_within(FIXED_BYTES, state_bytes, FIXED_STATES)
    steps = itertools.islice(_play(game, prepared), 0, count * STATE_EVERY, STATE_EVERY)
    states = []
    for _ in steps:
        states.append({name: array.copy() for name, array in game.inputs.items()})
        if prepared.protocol.action_mask and (mask := game.mask()) is not None:
            states[-1]["mask"] = mask
    return stack(states)


@prints_to_stderr()
@keeping_global_generators()
def random_score(prepared: PreparedAgent, score: Score) -> tuple[float | None, float]:
    """Random play's mean score, and how far above that its true mean may lie."""
    protocol, thorough = prepared.protocol, prepared.options.diagnostics
    if atari := protocol.atari:
        frames = min(atari.max_frames, protocol.max_steps * atari.frame_skip)
        if (published := reference_scores(atari.game)) and frames >= PUBLISHED_FRAMES:
            return published[0], 0.0
    if (atari or protocol.own_env) and not thorough:  # such steps may be costly
        return None, 0.0
    scores: list[float] = []
    steps, most_steps = _play(_game(prepared), prepared), STEPS_ON_REQUEST if thorough else STEPS
    for step, finished in enumerate(itertools.islice(steps, most_steps)):
        if finished is None:
            continue
        scores.append(finished)
        if len(scores) < FEWEST_EPISODES:
            continue
        # Only an agent close to random play needs many episodes of it.
        clear = abs(score.mean - np.mean(scores)) >= CLEAR_ERRORS * _standard_error(scores)
        if len(scores) == MOST_EPISODES or (clear and step >= CHEAP_STEPS and not thorough):
            break
    if len(scores) < FEWEST_EPISODES:
        return None, 0.0
    return float(np.mean(scores)), 2 * _standard_error(scores)


@prints_to_stderr()
@keeping_global_generators()
def mean_random_score(prepared: PreparedAgent) -> float:
    """Of the same episodes whatever the agent, so that it can be the 0 of a scale."""
    scores = (score for score in _play(_game(prepared), prepared) if score is not None)
    return float(np.mean(list(itertools.islice(scores, MOST_EPISODES))))


def _standard_error(scores: list[float]) -> float:
    return float(np.std(scores, ddof=1) / np.sqrt(len(scores)))


def _game(prepared: PreparedAgent) -> Game:
    from evalsvc.envs.make import make_game  # loads OpenCV, which a repeated run never needs

    return make_game(prepared.protocol, prepared.rollout.env_factory)


def _play(game: Game, prepared: PreparedAgent) -> Iterator[float | None]:
    """Without end. Yields before each step: the last episode's score if it has just ended."""
    finished = None
    for seed in itertools.count():
        generator, score, over = np.random.default_rng(seed), 0.0, False
        game.reset(seed)
        while not over:
            yield finished
            mask = game.mask() if prepared.protocol.action_mask else None
            allowed = prepared.agent.actions if mask is None else np.flatnonzero(mask)
            action = game.executed(int(generator.choice(allowed)))
            reward, terminated, truncated, _ = game.step(action)
            score, over, finished = score + reward, terminated or truncated, None
        finished = score
