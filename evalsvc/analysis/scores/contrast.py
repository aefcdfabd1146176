"""How two agents differ: in score, in the actions they choose, and along their episodes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.scores.info import is_rate
from evalsvc.analysis.scores.intervals import Interval, mean_interval, student_interval
from evalsvc.analysis.scores.ranges import UNBOUNDED, Range, known_range
from evalsvc.analysis.scores.summary import is_cut_short, score_interval, scores_of
from evalsvc.spec.episode import Doubles, Episode, Flags, Floats
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.run import EpisodeSummary, Run


def firsts(traces: Sequence[object]) -> Flags:
    """Which of them repeat no earlier one."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(trace, index) == index for index, trace in enumerate(traces)])


def mean_estimate(
    values: Sequence[float], traces: Sequence[object], limits: Range = UNBOUNDED
) -> Estimate:
    """Student's interval over training runs. Those with equal `traces` are copies."""
    low, high = student_interval(np.array(values), np.ones(len(values)), firsts(traces))
    if low is None or high is None or not np.ptp(values):
        return _estimate(np.mean(values), (None, None))
    return _estimate(np.mean(values), (max(low, limits[0]), min(high, limits[1])))


def score_estimate(run: Run, score_range: Range | None = None) -> Estimate:
    """Worked out anew, so that old runs and new ones have the same kind of interval."""
    stated = score_range or run.score.stated_range
    interval = score_interval(*scores_of(run.episodes), run.protocol, stated)
    return _estimate(run.score.mean, interval, bool(run.score.cut_short))


def fresh_estimate(
    run: Run, episodes: Iterable[Episode], score_range: Range | None, own_limit: int | None
) -> Estimate:
    """From more episodes of the run's agent."""
    played = [
        (one.score, one.trace_sha256, is_cut_short(one, run.protocol, own_limit))
        for one in episodes
    ]
    scores, traces, cut_short = zip(*played, strict=True)
    stated = score_range or run.score.stated_range
    interval = score_interval(np.array(scores), firsts(traces), run.protocol, stated)
    return _estimate(np.mean(scores), interval, any(cut_short))


def score_difference(
    first: Run, second: Run, score_range: Range | None = None
) -> tuple[Estimate, int]:
    """The second less the first, and the number of pairs: 0 if most seeds are not shared."""
    stated = score_range or first.score.stated_range or second.score.stated_range
    cut_short = bool(first.score.cut_short or second.score.cut_short)
    if not (pairs := _pairs(first, second)):
        old, new = (score_estimate(run, stated) for run in (first, second))
        return _estimate(new.value - old.value, _unpaired(old, new), cut_short), 0
    differences = np.array([later.score - earlier.score for earlier, later in pairs])
    distinct = firsts([(earlier.trace_sha256, later.trace_sha256) for earlier, later in pairs])
    low, high = known_range(first.protocol, stated)
    same_agent = first.model.plays_as(second.model) and first.protocol == second.protocol
    interval: Interval = None, None
    if same_agent and not differences.any():
        interval = 0.0, 0.0
    elif distinct.sum() > 1 or stated:
        held = all(low <= run.score.min and run.score.max <= high for run in (first, second))
        limits = (low - high, high - low) if held else UNBOUNDED
        interval = mean_interval(differences, distinct, limits)
    return _estimate(differences.mean(), interval, cut_short), len(pairs)


def info_differences(first: Run, second: Run) -> dict[str, Estimate]:
    """The second less the first, for each key that every episode of both reported."""
    found, pairs, both = {}, _pairs(first, second), (*first.episodes, *second.episodes)
    for key in (key for key in first.info if all(key in one.info for one in both)):
        old, new = (
            _estimate(one.mean, (one.ci_low, one.ci_high))  # type: ignore[arg-type]
            for one in (first.info[key], second.info[key])
        )
        found[key] = _estimate(new.value - old.value, _unpaired(old, new))
        if pairs:
            changes = np.array([later.info[key] - earlier.info[key] for earlier, later in pairs])
            distinct = firsts([(one.trace_sha256, other.trace_sha256) for one, other in pairs])
            limits = (-1, 1) if is_rate(np.array([one.info[key] for one in both])) else UNBOUNDED
            found[key] = _estimate(changes.mean(), mean_interval(changes, distinct, limits))
    return found


def _pairs(first: Run, second: Run) -> list[tuple[EpisodeSummary, EpisodeSummary]]:
    """None unless most seeds are shared, and a seed decides its episode."""
    by_seed = {episode.seed: episode for episode in first.episodes}
    pairs = [(by_seed[later.seed], later) for later in second.episodes if later.seed in by_seed]
    enough = 2 * len(pairs) > min(len(first.episodes), len(second.episodes))
    return pairs if enough and False not in (first.reproducible, second.reproducible) else []


def _unpaired(old: Estimate, new: Estimate) -> Interval:
    """Newcombe's rule, which keeps the lean of each interval."""
    if old.ci_low is None or old.ci_high is None or new.ci_low is None or new.ci_high is None:
        return None, None
    return (
        new.value - old.value - math.hypot(new.value - new.ci_low, old.ci_high - old.value),
        new.value - old.value + math.hypot(new.ci_high - new.value, old.value - old.ci_low),
    )


def _estimate(value: Any, interval: Interval, cut_short: bool = False) -> Estimate:
    return Estimate(value=value, ci_low=interval[0], ci_high=interval[1], cut_short=cut_short)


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
