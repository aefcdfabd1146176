"""Figures that an environment reports in `info`: each episode's last value, over a run."""

import difflib
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from evalsvc.analysis.scores.intervals import mean_interval
from evalsvc.analysis.scores.ranges import UNBOUNDED
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.spec.results.score import InfoFigure
from evalsvc.system.errors import BadInput

SUCCESS = "is_success"
"""Kept unasked."""


def is_rate(values: Doubles) -> bool:
    return bool(np.isin(values, (0, 1)).all())


def summarise_info(episodes: Sequence[EpisodeSummary]) -> dict[str, InfoFigure]:
    figures = {}
    for key in sorted({key for episode in episodes for key in episode.info}):
        having = [episode for episode in episodes if key in episode.info]
        values = np.array([episode.info[key] for episode in having])
        distinct = np.array([one.duplicate_of is None or one is having[0] for one in having])
        low, high = mean_interval(values, distinct, (0, 1) if is_rate(values) else UNBOUNDED)
        figures[key] = InfoFigure(
            mean=values.mean(), ci_low=low, ci_high=high, episodes=len(having)
        )
    return figures


def check_reported(wanted: Iterable[str], reported: Collection[str]) -> None:
    for key in wanted:
        if key not in reported:
            near = difflib.get_close_matches(key, reported, n=10, cutoff=0)
            raise BadInput(
                f"No episode's info had a number under {key!r}. "
                + (f"Use one of {', '.join(near)}." if near else "It had no number at all.")
            )
