"""Checks that a run's score follows from its episodes."""

from collections.abc import Sequence

import numpy as np

from evalsvc.analysis.scores.info import summarise_info
from evalsvc.analysis.scores.intervals import student_interval
from evalsvc.analysis.scores.summary import (
    human_normalised,
    is_cut_short,
    scores_of,
    summarise_scores,
    within_gate_bounds,
)
from evalsvc.spec.results.measurements import Gap
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import InfoFigure, Score
from evalsvc.verification.episode import Mismatch, expect, place

Figures = Score | Gap | InfoFigure


def check_summary(run: Run) -> str:
    expect("protocol_id", run.protocol_id, run.protocol.protocol_id, "the protocol hashes to")
    if not run.episodes:
        raise Mismatch("The run lists no episode.")
    firsts: dict[str, int] = {}
    for number, episode in enumerate(run.episodes):
        first = firsts.setdefault(episode.trace_sha256, number)
        recorded = (episode.episode, episode.duplicate_of)
        found = (number, None if first == number else first)
        expect("(episode, duplicate_of)", recorded, found, "the list gives")
    expect("steps", run.steps, sum(one.steps for one in run.episodes), "the episodes give")
    score = summarise_scores(run.episodes, run.protocol, run.score.stated_range)
    score = within_gate_bounds(score, run.score.gate_low, run.score.gate_high)
    if run.format_version == 1:
        scores, distinct = scores_of(run.episodes)
        low, high = student_interval(scores, np.ones(len(scores)), distinct)
        game = run.protocol.atari.game if run.protocol.atari else None
        normalised = human_normalised(score.mean, game)  # even where it was cut short
        score = score.model_copy(
            update={"ci_low": low, "ci_high": high, "human_normalised": normalised}
        )
    elif run.protocol.atari:
        for episode in run.episodes:
            cut = is_cut_short(episode, run.protocol, None)
            expect(f"{place(episode)}: cut_short", episode.cut_short, cut, "the protocol gives")
    expect_figures("score", run.score, score, "the episodes give")
    info = summarise_info(run.episodes)
    expect("The keys of info", [*run.info], [*info], "the episodes give")
    for key, figure in info.items():
        expect_figures(f"info.{key}", run.info[key], figure, "the episodes give")
    return "The protocol's hash and the score follow from the settings and the episodes."


def expect_figures(
    name: str, recorded: Figures, found: Figures, source: str, skip: Sequence[str] = ()
) -> None:
    # Intervals of format 1 took Student's point from a sum that was good to seven digits.
    slack = 1e-7 * ((found.ci_high or 0) - (found.ci_low or 0))
    for field, figure in found:
        kept = getattr(recorded, field)
        is_end = field in ("ci_low", "ci_high") and None not in (kept, figure)
        if field not in skip and not (is_end and abs(kept - figure) <= slack):
            expect(f"{name}.{field}", kept, figure, source)
