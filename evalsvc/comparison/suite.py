"""What a paper reports of a suite's runs, beyond the aggregates of its groups."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from evalsvc.analysis.scores import aggregate
from evalsvc.analysis.scores.contrast import mean_estimate
from evalsvc.analysis.scores.ranges import known_range
from evalsvc.comparison.groups import (
    Scales,
    Statistic,
    compare_groups,
    game_of,
    group_estimate,
)
from evalsvc.report.wording import number, rules
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.suite import Curve, Suite

PROFILE_POINTS, PROFILE_REACH, BAND_RESAMPLES = 61, 8.0, 2000
Groups = Mapping[str, Sequence[Run]]


def summarise_suite(
    final: Groups, by_step: Mapping[str, Mapping[int, Sequence[Run]]], scales: Scales, about: str
) -> Suite:
    """`about` says what the scales' 0 and 1 are."""
    found = compare_groups(final, scales)

    def estimate(statistic: Statistic, name: str, runs: Sequence[Run]) -> Estimate:
        return group_estimate(statistic, {name: runs}, scales, BAND_RESAMPLES)

    scores = np.concatenate([np.ravel(group.scores) for group in found.groups])
    low, high = scores.min(), scores.max()
    if scales:  # a few Atari scores are hundreds of times a human's, and would hide the rest
        high = min(high, max(PROFILE_REACH, np.quantile(scores, 0.9)))
    margin = (high - low) / 50 or 0.5
    levels = np.linspace(low - margin, high + margin, PROFILE_POINTS).tolist()
    return Suite(
        **dict(found),
        protocol=_in_words([run for runs in final.values() for run in runs], about),
        scales=dict(scales),
        raw_scores={
            name: tuple(_raw_score([r for r in runs if game_of(r) == game]) for game in found.games)
            for name, runs in final.items()
        },
        profiles=tuple(
            Curve(
                group=name,
                x=levels,
                y=[estimate(partial(aggregate.share_over, level=x), name, runs) for x in levels],
            )
            for name, runs in final.items()
        ),
        curves=tuple(
            Curve(group=name, x=[*at], y=[estimate(aggregate.iqm, name, at[step]) for step in at])
            for name, at in by_step.items()
            if len(at) > 1
        ),
    )


def _raw_score(runs: Sequence[Run]) -> Estimate:
    means, seeds = [run.score.mean for run in runs], [run.checkpoint.train_seed for run in runs]
    found = mean_estimate(means, range(len(runs)), known_range(runs[0].protocol))
    known = [seed for seed in seeds if seed is not None]
    if len(runs) == 1 or len(set(known)) < len(known):
        found = Estimate(value=found.value, ci_low=None, ci_high=None)
    return found.model_copy(update={"cut_short": any(run.score.cut_short for run in runs)})


def _in_words(runs: Sequence[Run], about: str) -> str:
    played: dict[str, dict[str, None]] = {}
    for run in runs:
        played.setdefault(rules(run.protocol), {})[game_of(run)] = None
    each = "; ".join(f"{', '.join(games)} with {text}" for text, games in played.items())
    first = runs[0]
    return (
        f"Each agent played {number(len(first.episodes))} episodes from seed {first.seed} in "
        f"{first.model.precision}: {each}. {about}"
    ).strip()
