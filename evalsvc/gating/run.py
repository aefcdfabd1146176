"""Decide whether a checkpoint meets its rules, and store the verdict."""

import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.numerics import parity_against
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.prepared import PreparedAgent, Source
from evalsvc.evaluation.reading import read_agent
from evalsvc.evaluation.record import record
from evalsvc.evaluation.sources import open_side, reading_for
from evalsvc.gating.baseline import Side, open_baseline
from evalsvc.gating.limits import check_limits, check_memory
from evalsvc.gating.score_gate import (
    USUAL_EPISODES,
    ScoreGate,
    episodes_to_keep,
    episodes_used,
    gate_seeds,
)
from evalsvc.gating.score_rule import agreeing, unchanged
from evalsvc.gating.sql_rules import check_sql
from evalsvc.rollout.pool import Pool
from evalsvc.spec.agent import Agent
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Contender, Outcome, RuleResult, Verdict
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound

GATE = "evalsvc gate "
WORST_FIRST: tuple[Outcome, ...] = ("fail", "undecided", "pass")


def run_gate(source: Source, options: GateOptions, store: Store, pool: Pool) -> Verdict:
    started = time.perf_counter()
    options = settled(options, store)
    named = None if options.baseline is None else open_side(options.baseline, store)
    # Reused episodes take no memory, so a limit on it needs real play.
    fresh = options.no_cache or options.limits_memory
    candidate = prepare(source, options.evaluation(no_cache=fresh), store, pool)
    reference = _read_reference(candidate, options)
    baseline = open_baseline(named, candidate, options, store) if options.max_drop else None
    seeds: Sequence[int] = range(options.seed, options.seed + options.budget)
    if options.tests_score:
        seeds = gate_seeds(candidate.protocol, options.seed, options.budget)

    results = _score_rules(options, candidate, baseline, seeds)
    command = gate_command(candidate.name, options)
    # The baseline first, so that `latest` then names the candidate.
    recorded = []
    if baseline and isinstance(baseline.player, PreparedAgent) and episodes_used(results[-1]):
        pairs = seeds[: episodes_used(results[-1])]
        gapless = pairs[-1] - pairs[0] == len(pairs) - 1
        recorded.append(record(baseline.player, pairs, store, None if gapless else command))
    kept = seeds[: episodes_to_keep(options, results)]
    run = record(candidate, kept, store, command, partial(agreeing, results))
    recorded.append(run)
    theirs = (baseline.run or recorded[0]) if baseline else None
    parity = parity_against(candidate, run, reference) if reference else run.parity
    results += check_limits(run, parity, options)
    results += check_memory([one.runtime for one in recorded], options)
    run_ids = {"run_id": run.run_id, "baseline_run_id": theirs.run_id if theirs else None}
    results += check_sql(store, options.sql, run_ids)
    verdict = Verdict(
        verdict_id=os.urandom(8).hex(),
        created_at=datetime.now(UTC),
        outcome=min((result.outcome for result in results), key=WORST_FIRST.index),
        run_id=run.run_id,
        env_id=run.protocol.env_id,
        protocol_id=run.protocol_id,
        seed=options.seed,
        candidate=_contender(run, parity=parity),
        baseline=_baseline_contender(baseline, theirs) if baseline and theirs else None,
        rules=tuple(results),
        wall_seconds=time.perf_counter() - started,
        command=command,
    )
    return store.commit(verdict).record


def settled(options: GateOptions, store: Store) -> GateOptions:
    """With a baseline run named for good, since `latest` moves, and its seeds as the default."""
    named = None if options.baseline is None else open_side(options.baseline, store)
    if not isinstance(named, SavedRun):
        return options
    if str(options.baseline).strip().lower() == "latest":
        _refuse_unproven(named.run, store)
    seed = options.seed if "seed" in options.model_fields_set else named.run.seed
    baseline = named.evidence_file or named.run.run_id
    return options.model_copy(update={"baseline": baseline, "seed": seed})


def _refuse_unproven(latest: Run, store: Store) -> None:
    """A gate's candidate becomes `latest`, so a second try would set it against itself and pass."""
    if not latest.command.startswith(GATE):
        return
    with suppress(NotFound):
        verdict = store.find("latest", "gate").evidence.record
        if isinstance(verdict, Verdict) and verdict.passed and verdict.run_id == latest.run_id:
            return
    raise BadInput(
        f"`latest` is now run {latest.run_id} of {latest.checkpoint.path}, from a gate that did "
        f"not pass: {latest.command}. Give --baseline a run's id; `evalsvc runs list` shows them."
    )


def _score_rules(
    options: GateOptions,
    candidate: PreparedAgent,
    baseline: Side | None,
    seeds: Sequence[int],
) -> list[RuleResult]:
    """The rule against the baseline comes last."""
    same = baseline is not None and baseline.is_same_model(candidate)
    rival, results = None if same else baseline, []
    if rival or options.min_score is not None:
        results = ScoreGate(options, Side(player=candidate), rival, seeds).run()
    return [*results, unchanged(options)] if same else results


def _read_reference(candidate: PreparedAgent, options: GateOptions) -> Agent | None:
    if options.reference is None:
        return None
    reading = reading_for(options.reference, candidate.options, candidate.protocol.env_id)
    ours, theirs = candidate.agent, read_agent(options.reference, reading)
    fits = [(a.observation.shape, a.observation.dtype, a.actions, a.pixels) for a in (ours, theirs)]
    if fits[0] != fits[1]:
        raise BadInput(
            f"{options.reference} and {candidate.name} differ in their observations or actions, "
            "so their Q-values cannot be set side by side. Check --reference."
        )
    return theirs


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


def _baseline_contender(baseline: Side, run: Run) -> Contender:
    if isinstance(baseline.player, PreparedAgent):
        return _contender(run, checkpoint=baseline.player.agent.checkpoint)
    return _contender(run, latency_p50_ms=None)


def gate_command(checkpoint: str, options: GateOptions) -> str:
    seeds = range(options.seed, options.seed + USUAL_EPISODES)
    words = shlex.split(evaluate_command(checkpoint, options.evaluation(), seeds))[2:]
    for name, value in options:
        is_rule = name == "episodes" or name not in EvaluateOptions.model_fields
        if is_rule and name in options.model_fields_set and value is not None:
            for one in value.values() if name == "sql" else [value]:
                values = one if isinstance(one, tuple) else [one]
                words += [f"--{name.replace('_', '-')}", *map(str, values)]
    return GATE + shlex.join(words)
