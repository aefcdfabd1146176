"""Decide whether a checkpoint meets its rules, and store the verdict."""

import os
import shlex
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.numerics import parity_against
from evalsvc.evaluation.play import play
from evalsvc.evaluation.prepared import PreparedAgent, Source
from evalsvc.evaluation.record import record
from evalsvc.evaluation.reuse import is_reproducible
from evalsvc.gating.baseline import GatedAgent
from evalsvc.gating.history import GATE_COMMAND
from evalsvc.gating.info_rule import check_info
from evalsvc.gating.inputs import GateInputs, read_inputs
from evalsvc.gating.limits import check_limits, check_memory
from evalsvc.gating.score_gate import (
    FIRST_BLOCK,
    USUAL_EPISODES,
    ScoreGate,
    all_deterministic,
    episodes_to_keep,
    episodes_used,
    gate_seeds,
)
from evalsvc.gating.score_rule import agreeing, unchanged
from evalsvc.gating.sql_rules import check_sql
from evalsvc.rollout.pool import Pool
from evalsvc.spec.env_kwargs import kwargs_texts
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Contender, Outcome, RuleResult, Verdict
from evalsvc.store.store import Store

WORST_FIRST: tuple[Outcome, ...] = ("fail", "undecided", "pass")


def run_gate(
    source: Source, options: GateOptions, store: Store, pool: Pool, *, was_latest: bool = False
) -> Verdict:
    started = time.perf_counter()
    return decide(read_inputs(source, options, store, pool, was_latest=was_latest), store, started)


def decide(inputs: GateInputs, store: Store, started: float) -> Verdict:
    """`started` is the `perf_counter` from before the inputs were read."""
    options, candidate, baseline = inputs.options, inputs.candidate, inputs.baseline
    seeds: Sequence[int] = range(options.seed, options.seed + options.budget)
    if options.tests_score:
        deterministic = all_deterministic(GatedAgent(playable=candidate), baseline)
        seeds = gate_seeds(candidate.protocol, deterministic, options.seed, options.budget)

    if baseline and baseline.playable and not _repeats(candidate, seeds):
        baseline.shift, baseline.stored, baseline.outdated = len(seeds), {}, True
    results = _score_rules(options, candidate, baseline, seeds)
    command = gate_command(candidate.name, options)

    def marked(run: Run) -> Run:
        return run.model_copy(update={"stopped_early": len(run.episodes) < len(seeds)})

    # The baseline first, so that `latest` then names the candidate.
    recorded, pairs = [], seeds[: episodes_used(results[-1]) if baseline else 0]
    if baseline and isinstance(baseline.playable, PreparedAgent) and pairs:
        gapless = pairs[-1] - pairs[0] == len(pairs) - 1
        theirs = record(
            baseline.playable,
            baseline.own_seeds(pairs),
            store,
            None if gapless else command,
            marked,
        )
        recorded.append(theirs)
    kept = seeds[: episodes_to_keep(options, results)]
    run = record(candidate, kept, store, command, lambda run: marked(agreeing(results, run)))
    recorded.append(run)
    rival = _baseline_contender(baseline, recorded[0], pairs) if baseline else None
    parity = parity_against(candidate, run, inputs.reference) if inputs.reference else run.parity
    results += [inputs.golden.result] if inputs.golden else []
    results += check_limits(run, parity, options)
    results += check_info(run, options, stopped=len(kept) < len(seeds))
    results += check_memory([one.runtime for one in recorded], options)
    results += check_sql(store, options.sql, run.run_id, rival)
    verdict = Verdict(
        verdict_id=os.urandom(8).hex(),
        created_at=datetime.now(UTC),
        outcome=min((result.outcome for result in results), key=WORST_FIRST.index),
        run_id=run.run_id,
        env_id=run.protocol.env_id,
        protocol_id=run.protocol_id,
        seed=options.seed,
        candidate=_contender(run, parity=parity),
        baseline=rival,
        rules=tuple(results),
        inputs_sha256=inputs.sha256,
        wall_seconds=time.perf_counter() - started,
        command=command,
    )
    return store.commit(verdict).record


def _repeats(candidate: PreparedAgent, seeds: Sequence[int]) -> bool:
    if not candidate.protocol.own_env:
        return True
    play(candidate, seeds[:FIRST_BLOCK])
    return bool(is_reproducible(candidate, seeds[:FIRST_BLOCK]))


def _score_rules(
    options: GateOptions,
    candidate: PreparedAgent,
    baseline: GatedAgent | None,
    seeds: Sequence[int],
) -> list[RuleResult]:
    """The rule against the baseline comes last."""
    same = baseline is not None and baseline.is_same_model(candidate)
    rival, results = None if same else baseline, []
    if rival or options.min_score is not None:
        results = ScoreGate(options, GatedAgent(playable=candidate), rival, seeds).run()
    return [*results, unchanged(options)] if same else results


def _contender(run: Run, **changes: Any) -> Contender:
    return Contender(
        checkpoint=run.checkpoint,
        run_id=run.run_id,
        model_sha256=run.model.sha256,
        precision=run.model.precision,
        size_bytes=run.model.size_bytes,
        device=run.engine.device,
        latency_p50_ms=run.runtime.latency_p50_ms,
        episodes=len(run.episodes),
        score_mean=run.score.mean,
        cut_short=run.score.cut_short,
        parity=run.parity,
    ).model_copy(update=changes)


def _baseline_contender(baseline: GatedAgent, recorded: Run, pairs: Sequence[int]) -> Contender:
    """`recorded` is its run from this gate; with no pairs, it is the candidate's, of one model."""
    if isinstance(baseline.playable, PreparedAgent):
        return _contender(recorded, checkpoint=baseline.playable.agent.checkpoint)
    assert baseline.run is not None
    if not baseline.departs_from_run(pairs):
        return _contender(baseline.run, latency_p50_ms=None)
    if not pairs:
        return _contender(recorded, checkpoint=baseline.run.checkpoint)
    return _contender(
        baseline.run,
        device=recorded.engine.device,
        latency_p50_ms=None,
        episodes=len(pairs),
        score_mean=fmean(played.score for played in baseline.scores(pairs)),
        played_again=True,
    )


def gate_command(checkpoint: str, options: GateOptions) -> str:
    seeds = range(options.seed, options.seed + USUAL_EPISODES)
    words = shlex.split(evaluate_command(checkpoint, options.evaluation(), seeds))[2:]
    if options.baseline and not options.seed:  # left out, it would be the baseline run's
        words += ["--seed", "0"] * ("seed" in options.model_fields_set)
    for name, value in options:
        is_rule = name == "episodes" or name not in EvaluateOptions.model_fields
        if is_rule and name in options.model_fields_set and value is not None:
            each = kwargs_texts(value) if name.endswith("_info") else [value]
            for one in value.values() if name == "sql" else each:
                values = one if isinstance(one, tuple) else [one]
                words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return GATE_COMMAND + shlex.join(words)
