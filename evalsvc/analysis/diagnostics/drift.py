"""A learned model's errors after 1, 2, ... steps of the actions that were really played."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.returns import realised_returns, terminals, training_rewards
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import Doubles, Episode
from evalsvc.spec.signature import Arrays

DRIFT_STEPS = 10
FEWEST_REWARDS, CLOSE_FIT = 30, 0.5


def what_followed(
    episode: Episode, starts: NDArray[np.int64], facts: TrainingFacts, tail: float | None
) -> Arrays:
    """[starts, DRIFT_STEPS]: each `action`, its `reward`, and the `value` and `return` of the
    state that it led to. NaN once the episode, or a life that training took for one, is over."""
    steps = starts[:, None] + np.arange(DRIFT_STEPS + 1)
    lives = np.append(0, np.cumsum(terminals(episode, facts)))
    known = np.minimum(steps, episode.steps - 1)
    goes_on = (steps < episode.steps) & (lives[known] == lives[starts, None])

    def along(values: NDArray[Any]) -> Doubles:
        return np.where(goes_on, values[known], np.nan)

    return {
        "action": episode.actions[known[:, :-1]].astype(np.int64),
        "reward": along(training_rewards(episode, facts))[:, :-1],
        "value": along(episode.value)[:, 1:],
        "return": along(realised_returns(episode, facts, tail))[:, 1:],
    }


def drift_figures(predicted: Arrays, real: Arrays) -> dict[str, Any]:
    return {
        "reward_drift": _mean_errors(predicted["reward"], real["reward"]),
        "value_drift": _mean_errors(predicted["value"], real["value"]),
        "return_drift": _mean_errors(predicted["value"], real["return"]),
        "reward_ratio": _ratio(predicted["reward"], real["reward"]),
    }


def _mean_errors(predicted: Doubles, real: Doubles) -> tuple[float, ...] | None:
    """By step, as far as any is known."""
    errors = np.abs(predicted - real).T
    return tuple(float(np.nanmean(step)) for step in errors if np.isfinite(step).any()) or None


def _ratio(predicted: Doubles, real: Doubles) -> float | None:
    """The median of real / predicted at the first step, if scaling by it fits most rewards.

    Only the larger half of the predictions count, since a ratio of small ones is mostly noise.
    """
    sizes = np.abs(predicted[:, 0])
    kept = (sizes >= np.median(sizes)) & (sizes > 0)
    predicted, real = predicted[kept, 0], real[kept, 0]
    if len(real) < FEWEST_REWARDS:
        return None
    ratio = float(np.median(real / predicted))
    fits = np.median(np.abs(ratio * predicted - real)) < CLOSE_FIT * np.median(np.abs(real))
    return ratio if fits else None
