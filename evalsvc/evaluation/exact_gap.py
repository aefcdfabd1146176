"""The overestimation gap against Q* itself, on the problems where that is known."""

from collections.abc import Iterable

import numpy as np

from evalsvc.envs.tabular import PROBLEMS
from evalsvc.spec.episode import Episode
from evalsvc.spec.protocol import Protocol


def exact_gap(protocol: Protocol, gamma: float | None, episodes: Iterable[Episode]) -> float | None:
    """The mean of Q less Q* over every executed action, or of V less V*; None where not known."""
    if gamma is None or protocol.own_env or protocol.env_kwargs or protocol.env_id not in PROBLEMS:
        return None
    problem = PROBLEMS[protocol.env_id]()
    optimal = problem.optimal_q(gamma)
    total, steps = 0.0, 0
    for episode in episodes:
        true = optimal[problem.states_visited(episode.actions)]
        best = true.max(axis=1) if episode.q is None else true[range(len(true)), episode.actions]
        total += float((episode.predicted_return - best).sum())
        steps += episode.steps
    return total / steps if steps and np.isfinite(total) else None
