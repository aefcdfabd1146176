"""Checks that a run's figures follow from its episodes, and its episodes from the game."""

from functools import partial
from itertools import islice

from evalsvc.analysis.gap import GapTally
from evalsvc.analysis.scores.intervals import ratio_interval, student_interval
from evalsvc.analysis.scores.summary import scores_of
from evalsvc.envs.maker import env_maker
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepared import Playable
from evalsvc.evaluation.tails import tail_returns
from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import Pool
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.store.evidence import checked_states_file, read_evidence
from evalsvc.store.saved_run import SavedRun
from evalsvc.system.errors import NotFound
from evalsvc.verification.episode import (
    COLUMNS,
    EpisodeCheck,
    Mismatch,
    expect,
    follows_from_outputs,
    place,
)
from evalsvc.verification.summary import expect_figures

EPISODES_A_WORKER = 16
"""At a time, so that memory stays flat and a mismatch ends the check early."""


class Skipped(Exception):
    """What the check needs is not at hand."""


def check_tables(saved: SavedRun) -> str:
    """What SQL shows of a stored run, and the evidence files that were written with it."""
    run, found = saved.run, saved.store.find(saved.run.run_id, "evaluation")
    if found.evidence_file.is_file():
        if read_evidence(found.evidence_file) != run:
            raise Mismatch(f"{found.evidence_file} differs from the stored run.")
        if found.evidence_file.with_suffix(".parquet").is_file():
            checked_states_file(found.evidence_file, run)
    if found.waiting_states:
        raise Skipped("The store is locked, and has yet to take this run in.")
    figures = {"score_mean": run.score.mean, "overestimation_gap": run.gap.mean}
    figures |= {"score_ci_low": run.score.ci_low, "score_ci_high": run.score.ci_high}
    figures |= {"max_abs_error": run.parity.max_abs_error, "steps": run.steps}
    names = ("episode", "seed", "score", "steps", "end_reason", "trace_sha256")
    episodes = [episode.model_dump(include=set(names)) for episode in run.episodes]
    for table, expected in (("runs", [figures]), ("episodes", episodes)):
        query = f"SELECT {', '.join(expected[0])} FROM {table} WHERE run_id = $run ORDER BY ALL"
        rows = saved.store.query(query, {"run": run.run_id}).rows
        expect(f"The number of rows in {table}", len(rows), len(expected), "the record has")
        for number, (row, recorded) in enumerate(zip(rows, expected, strict=True)):
            for value, (name, wanted) in zip(row, recorded.items(), strict=True):
                expect(f"{table}.{name} in row {number}", value, wanted, "the record has")
    return "The store's rows and evidence files agree with the record."


def check_replay(
    saved: SavedRun, playable: Playable | None, options: EvaluateOptions, pool: Pool
) -> str:
    run, replayed, tally = saved.run, 0, GapTally(saved.run.training)
    if run.states_sha256 is None:
        raise Skipped("The run kept no states, so its gap is not checked.")
    check = EpisodeCheck(
        run.model_copy(update={"episodes": ()}),  # it is sent again with each episode
        env_maker(run.protocol, options.env_factory),
        playable.rollout if playable else None,
        same_bits=playable is not None and _played_it(playable, run),
    )
    calls = (
        partial(check, run.episodes[number], {name: rows[name] for name in COLUMNS if name in rows})
        for number, rows in saved.states()
    )
    assert isinstance(pool, LocalPool)
    while some := list(islice(calls, EPISODES_A_WORKER * pool.workers)):
        for outcome in pool.each(some, options.step_timeout):
            if isinstance(outcome, Mismatch):
                raise outcome
            tally.add(outcome)
        replayed += len(some)
    expect("The number of episodes", len(run.episodes), replayed, "there are states for")
    interval = student_interval if run.format_version == 1 else ratio_interval
    gap = tally.result(scores_of(run.episodes)[1], interval)
    # Format 1 gave no gap where any episode was left out.
    if not (run.format_version == 1 and gap.episodes_left_out and run.gap.mean is None):
        expect_figures("gap", run.gap, gap, "the states give", skip=("null_reason", "exact"))
    what = "policy" if run.model.head.kind == "policy" else "Q"
    q = (
        f"the model gives the stored {what}"
        if playable
        else f"{what} was not checked against the model"
    )
    return (
        f"Stock Gymnasium gives the same frames, rewards and endings in {replayed:,} episodes of "
        f"{run.steps:,} steps in all; {q}."
    )


def check_actions(run: Run, playable: Playable | None) -> str:
    """Any actions at all replay faithfully, so the model has to choose them again."""
    if playable is None or playable.engine.device != run.engine.device:
        raise _cannot_choose(run)
    seeds = [episode.seed for episode in run.episodes]
    tails = tail_returns(playable, run.training, seeds) if _has_tails(run) else {}
    try:
        for episode, played in zip(run.episodes, episodes(playable, seeds), strict=True):
            what, tail = place(episode), tails.get(episode.seed)
            expect(
                f"{what}: trace_sha256",
                episode.trace_sha256,
                played.trace_sha256,
                "the model plays",
            )
            expect(f"{what}: tail_return", episode.tail_return, tail, "the model plays")
    except Mismatch:
        if _played_it(playable, run):
            raise
        raise _cannot_choose(run) from None
    return "The model plays the same episodes again."


def needs_playing(run: Run) -> bool:
    return not follows_from_outputs(run) or run.states_sha256 is None or _has_tails(run)


def _has_tails(run: Run) -> bool:
    return any(episode.tail_return is not None for episode in run.episodes)


def _cannot_choose(run: Run) -> Exception:
    if run.states_sha256:
        return Skipped("That needs the model, on the hardware and versions that played the run.")
    return NotFound(
        f"Run {run.run_id} kept no states, so only its model can show that it is true, on "
        "the hardware and versions that played it. Give --checkpoint FILE there."
    )


def _played_it(playable: Playable, run: Run) -> bool:
    """evalsvc's own code is left out: no change of it may change a model's outputs."""
    ours, theirs = (
        engine.model_copy(update={"versions": engine.versions | {"evalsvc": ""}})
        for engine in (playable.engine, run.engine)
    )
    return ours == theirs and playable.model.sha256 == run.model.sha256
