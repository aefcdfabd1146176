"""Seeded random play: the score to beat, and states that depend on no checkpoint."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numpy as np

from evalsvc.analysis.scores.summary import reference_scores
from evalsvc.envs.game import Game, episode_fault
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.rollout.pool import Rollout
from evalsvc.spec.results.score import Score
from evalsvc.spec.signature import Arrays, rows_within, stack

FIXED_STATES, FIXED_BYTES, STATE_EVERY = 2048, 64 << 20, 4
FEWEST_EPISODES, MOST_EPISODES = 5, 30
CLEAR_ERRORS = 6
CHEAP_STEPS, STEPS, STEPS_ON_REQUEST = 800, 5_000, 100_000
PUBLISHED_FRAMES = 18_000
"""The cap under which Atari's random scores were measured."""


def fixed_states(prepared: PreparedAgent) -> Arrays:
    """An agent with a memory sees each as if it were an episode's first."""
    return _with_game(prepared, _states)


def random_score(prepared: PreparedAgent, score: Score) -> tuple[float | None, float]:
    """Random play's mean score, and how far above that its true mean may lie."""
    protocol, thorough = prepared.protocol, prepared.options.diagnostics
    if atari := protocol.atari:
        frames = min(atari.max_frames, protocol.max_steps * atari.frame_skip)
        if (published := reference_scores(atari.game)) and frames >= PUBLISHED_FRAMES:
            return published[0], 0.0
    if (atari or protocol.own_env) and not thorough:  # such steps may be costly
        return None, 0.0
    if thorough:
        scores = _with_game(prepared, partial(_scores, most_steps=STEPS_ON_REQUEST))
    else:
        scores = _with_game(prepared, partial(_scores, most_steps=STEPS, rival=score.mean))
    if len(scores) < FEWEST_EPISODES:
        return None, 0.0
    return float(np.mean(scores)), 2 * _standard_error(scores)


def mean_random_score(prepared: PreparedAgent) -> float:
    """Of the same episodes whatever the agent, so that it can be the 0 of a scale."""
    return float(np.mean(_with_game(prepared, _scores)))


def _with_game[Result](prepared: PreparedAgent, job: Callable[[Game, Rollout], Result]) -> Result:
    """The user's own is played in a watched process."""
    run = partial(_on_new_game, job, prepared.rollout)
    if not prepared.protocol.own_env:
        return run()
    result: Result = prepared.pool.run(run, prepared.options.step_timeout)
    return result


def _on_new_game[Result](job: Callable[[Game, Rollout], Result], rollout: Rollout) -> Result:
    from evalsvc.envs.make import make_game  # loads OpenCV, which a repeated run never needs

    with closing(make_game(rollout.protocol, rollout.env_factory)) as game:
        return job(game, rollout)


def _states(game: Game, rollout: Rollout) -> Arrays:
    count, states = rows_within(FIXED_BYTES, rollout.signature.state_bytes, FIXED_STATES), []
    for _ in itertools.islice(_play(game, rollout), 0, count * STATE_EVERY, STATE_EVERY):
        states.append({name: array.copy() for name, array in game.inputs.items()})
        if rollout.protocol.action_mask and (mask := game.mask()) is not None:
            states[-1]["mask"] = mask
    return stack(states)


def _scores(
    game: Game, rollout: Rollout, most_steps: int | None = None, rival: float | None = None
) -> list[float]:
    """It stops early once they are clearly unlike the `rival` score."""
    scores: list[float] = []
    for step, finished in enumerate(itertools.islice(_play(game, rollout), most_steps)):
        if finished is None:
            continue
        scores.append(finished)
        if len(scores) == MOST_EPISODES:
            break
        may_stop = len(scores) >= FEWEST_EPISODES and step >= CHEAP_STEPS
        if may_stop and rival is not None:
            errors = CLEAR_ERRORS * _standard_error(scores)
            if abs(rival - np.mean(scores)) >= errors:
                break
    return scores


def _standard_error(scores: list[float]) -> float:
    return float(np.std(scores, ddof=1) / np.sqrt(len(scores)))


def _play(game: Game, rollout: Rollout) -> Iterator[float | None]:
    """Without end. Yields before each step: the last episode's score if it has just ended."""
    protocol, finished = rollout.protocol, None
    # Where no flag says, the agent has kept to the mask, and the user's game may insist on it.
    masked = protocol.action_mask or (protocol.own_env and rollout.checks_mask)
    for seed in itertools.count():
        generator, score = np.random.default_rng(seed), 0.0
        game.reset(seed)
        for step in itertools.count():
            yield finished
            mask = game.mask() if masked else None
            if mask is not None and not mask.any():
                raise episode_fault("allowed random play no action", seed, step - 1)
            allowed = rollout.signature.actions if mask is None else np.flatnonzero(mask)
            action = game.executed(int(generator.choice(allowed)))
            reward, terminated, truncated, _ = game.step(action)
            score, finished = score + reward, None
            if terminated or truncated:
                break
        finished = score
