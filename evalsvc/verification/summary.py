"""Checks that a run's score follows from its episodes."""

from evalsvc.analysis.scores.summary import summarise_scores
from evalsvc.spec.results.run import Run
from evalsvc.verification.episode import Mismatch, expect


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
    for name, figure in summarise_scores(run.episodes, run.protocol):
        expect(f"score.{name}", getattr(run.score, name), figure, "the episodes give")
    return "The protocol's hash and the score follow from the settings and the episodes."
