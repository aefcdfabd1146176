"""Sequential halving on common seeds, within a budget of steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.scores.intervals import student_interval
from evalsvc.spec.episode import Doubles

MANY_CANDIDATES, SHARE_FOR_MANY = 40, 0.3
"""From that many, the race and the winner's run take this share of the full grid's steps."""
CANDIDATES_WORTH, LARGEST_SHARE = 10, 0.9
"""With fewer, the race takes what the grid would for this many, up to this share of it."""
FEWEST_EPISODES = 3


class Outcomes(NamedTuple):
    """Of one candidate's episodes, in the order of the common seeds."""

    scores: Doubles
    steps: Doubles


PlayTo = Callable[[Sequence[int], int], Mapping[int, Outcomes]]
"""Has some candidates play the first so many seeds. One that cannot play is left out."""


@dataclass(frozen=True)
class Race:
    outcomes: dict[int, Outcomes]
    ranking: list[int]
    """The winner first; then those that lasted longest, by their mean scores."""

    def is_tied(self, candidate: int) -> bool:
        """Whether the 95% interval of its paired difference from the winner reaches zero."""
        theirs = self.outcomes[candidate].scores
        lead = self.outcomes[self.ranking[0]].scores[: len(theirs)] - theirs
        if not np.ptp(lead):  # That interval has no width, so a sign test decides.
            return bool(lead[0] <= 0 or 0.5 ** len(lead) > 0.025)
        low, _ = student_interval(lead, np.ones(len(lead)), np.ones(len(lead), np.bool_))
        return low is None or low <= 0


def race(play_to: PlayTo, candidates: int, grid_episodes: int) -> Race:
    """The full grid would play `grid_episodes` of each. Only scores and lengths decide the course.

    Candidates are never judged by their neighbours, so their order matters only in an exact tie,
    where the later one wins.
    """
    outcomes: dict[int, Outcomes] = {}
    left, dropped = list(range(candidates)), list[int]()
    episodes = max(FEWEST_EPISODES, int(grid_episodes * _share(candidates) / _rounds(candidates)))
    while len(left) > 1:
        played = play_to(left, episodes)
        outcomes = {one: kept for one, kept in outcomes.items() if one not in left} | dict(played)
        left = sorted(played, key=lambda one: (played[one].scores.mean(), one), reverse=True)
        keep = math.ceil(len(left) / 2)
        left, dropped = left[:keep], left[keep:] + dropped
        if not left and dropped:  # the leaders could not play on
            left, dropped = dropped[:1], dropped[1:]
        if len(left) > 1:
            episodes += _more_episodes(outcomes, left, candidates, grid_episodes)
    return Race(outcomes, left + dropped)


def _more_episodes(
    outcomes: Mapping[int, Outcomes], left: list[int], candidates: int, grid_episodes: int
) -> int:
    """The steps that remain are shared equally between the rounds that remain."""
    lengths = {one: played.steps.mean() for one, played in outcomes.items()}
    budget = _share(candidates) * grid_episodes * sum(lengths.values())
    if candidates >= MANY_CANDIDATES:
        budget -= grid_episodes * max(lengths[one] for one in left)
    budget -= sum(played.steps.sum() for played in outcomes.values())
    return max(0, int(budget / _rounds(len(left)) / sum(lengths[one] for one in left)))


def _share(candidates: int) -> float:
    if candidates >= MANY_CANDIDATES:
        return SHARE_FOR_MANY
    return min(LARGEST_SHARE, CANDIDATES_WORTH / candidates)


def _rounds(candidates: int) -> int:
    return max(1, math.ceil(math.log2(candidates)))
