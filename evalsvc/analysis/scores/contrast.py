"""How two agents differ: in score, in the actions they choose, and along their episodes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.scores.intervals import ratio_interval
from evalsvc.spec.episode import Doubles, Floats
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import Score


def mean_estimate(values: Sequence[float], traces: Sequence[object]) -> Estimate:
    """Values with equal `traces` are copies, which never narrow the interval."""
    firsts = {trace: index for index, trace in reversed(list(enumerate(traces)))}
    distinct = np.zeros(len(values), bool)
    distinct[list(firsts.values())] = True
    low, high = ratio_interval(np.array(values), np.ones(len(values)), distinct)
    return Estimate(value=np.mean(values), ci_low=low, ci_high=high)


def score_estimate(score: Score) -> Estimate:
    return Estimate(value=score.mean, ci_low=score.ci_low, ci_high=score.ci_high)


def score_difference(first: Run, second: Run) -> tuple[Estimate, int]:
    """The second less the first, and the number of pairs: 0 if most seeds are not shared."""
    by_seed = {episode.seed: episode for episode in first.episodes}
    pairs = [(by_seed[later.seed], later) for later in second.episodes if later.seed in by_seed]
    if 2 * len(pairs) > min(len(first.episodes), len(second.episodes)):
        differences = [later.score - earlier.score for earlier, later in pairs]
        traces = [(earlier.trace_sha256, later.trace_sha256) for earlier, later in pairs]
        return mean_estimate(differences, traces), len(pairs)
    value = second.score.mean - first.score.mean
    reaches = [
        one.ci_high - one.mean for one in (first.score, second.score) if one.ci_high is not None
    ]
    if len(reaches) < 2:
        return Estimate(value=value, ci_low=None, ci_high=None), 0
    reach = math.hypot(*reaches)
    return Estimate(value=value, ci_low=value - reach, ci_high=value + reach), 0


def regrets(first_q: Floats, second_q: Floats) -> Doubles:
    """For each state, the Q that each agent thinks the other's greedy action loses, summed."""
    rows = np.arange(len(first_q))
    first_loses = first_q.max(axis=1) - first_q[rows, second_q.argmax(axis=1)]
    second_loses = second_q.max(axis=1) - second_q[rows, first_q.argmax(axis=1)]
    return np.asarray(first_loses + second_loses, np.float64)


def parting_step(first_actions: NDArray[Any], second_actions: NDArray[Any]) -> int | None:
    shared = min(len(first_actions), len(second_actions))
    differing = np.flatnonzero(first_actions[:shared] != second_actions[:shared])
    return int(differing[0]) if len(differing) else None
