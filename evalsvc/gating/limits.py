"""A gate's rules about one finished run, each with its reason in plain words."""

from collections.abc import Iterator, Sequence

from evalsvc.gating.score_rule import unseen_rate
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.results.measurements import Parity, Runtime
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Outcome, RuleResult

MEGABYTE = 1e6


def check_limits(run: Run, parity: Parity, options: GateOptions) -> Iterator[RuleResult]:
    runtime = run.runtime
    against = f"against {options.reference or 'the reference'} on {parity.states:,} real states"
    if options.max_error is not None:
        what = f"The largest error {against}, computed in {parity.compute_type},"
        yield _at_most("max-error", what, parity.max_abs_error, options.max_error)
    if options.min_agreement is not None:
        yield _agreement(parity, against, options.min_agreement)
    if options.max_gap is not None:
        yield _gap(run, options.max_gap)
    if options.max_latency_ms is not None:
        what = f"The p95 latency of one state on {run.engine.device_name}"
        yield _at_most("max-latency", what, runtime.latency_p95_ms, options.max_latency_ms, " ms")
    if (limit := options.max_model_vram_mb) is not None:
        yield _vram("max-model-vram", "The model's VRAM", runtime.vram_model_bytes, limit)


def check_memory(runtimes: Sequence[Runtime], options: GateOptions) -> Iterator[RuleResult]:
    """Over all of the gate's runs, since its agents take turns in the same processes."""
    if options.max_ram_mb is not None:
        peak = max(runtime.peak_ram_bytes for runtime in runtimes) / MEGABYTE
        yield _at_most("max-ram", "Peak RAM", peak, options.max_ram_mb, " MB")
    if options.max_vram_mb is not None:
        peak = max(one.peak_vram_bytes or 0 for one in runtimes)
        yield _vram("max-vram", "Peak VRAM", peak, options.max_vram_mb)


def _at_most(rule: str, what: str, value: float, limit: float, unit: str = "") -> RuleResult:
    within = value <= limit
    side = "within" if within else "over"
    return RuleResult(
        rule=rule,
        outcome="pass" if within else "fail",
        reason=f"{what} is {value:.4g}{unit}, {side} the limit of {limit:g}{unit}.",
        value=value,
        limit=limit,
    )


def _agreement(parity: Parity, against: str, limit: float) -> RuleResult:
    enough = parity.action_agreement >= limit
    reason = (
        f"Greedy actions {against} agree in {parity.action_agreement:.2%}, "
        f"{'at least' if enough else 'under'} the {limit:.2%} required."
    )
    if parity.max_changed_action_gap is not None:
        reason += (
            f" A changed action gives up at most {parity.max_changed_action_gap:.3g} of "
            f"{parity.preference}; the median action gap is {parity.median_action_gap:.3g}."
        )
    return RuleResult(
        rule="min-agreement",
        outcome="pass" if enough else "fail",
        reason=reason,
        value=parity.action_agreement,
        limit=limit,
    )


def _gap(run: Run, limit: float) -> RuleResult:
    gap = run.gap
    if gap.mean is None:
        reason = f"The overestimation gap is unknown: {gap.null_reason}"
        return RuleResult(rule="max-gap", outcome="undecided", reason=reason, limit=limit)
    counted = len(run.episodes) - gap.episodes_left_out
    episodes = f"{counted} of {len(run.episodes)}" if gap.episodes_left_out else counted
    if counted <= gap.episodes_left_out:  # A stall is where Q is most wrong.
        reason = (
            f"The overestimation gap is known in only {episodes} episodes; the others stalled or "
            "were cut off. Allow longer episodes, or help it to serve."
        )
        return RuleResult(
            rule="max-gap", outcome="undecided", reason=reason, value=gap.mean, limit=limit
        )
    if gap.ci_low is None or gap.ci_high is None:
        if (count := len(run.episodes)) > 1 and run.score.distinct_episodes == 1:
            result = _at_most(
                "max-gap", f"The overestimation gap of each of {count} episodes", gap.mean, limit
            )
            rate = unseen_rate(count, 0.05) * 100
            caveat = f"That rules out another gap in more than {rate:.3g}% of episodes."
            return result.model_copy(update={"reason": f"{result.reason} {caveat}"})
        reason = "These episodes give the overestimation gap no interval. Raise --episodes."
        return RuleResult(
            rule="max-gap", outcome="undecided", reason=reason, value=gap.mean, limit=limit
        )
    outcome: Outcome = "undecided"
    side = "on either side of"
    if gap.ci_high <= limit:
        outcome, side = "pass", "within"
    elif gap.ci_low > limit:
        outcome, side = "fail", "over"
    reason = (
        f"The overestimation gap over {episodes} episodes is {gap.mean:.4g} (95% interval "
        f"{gap.ci_low:.4g} to {gap.ci_high:.4g}), {side} the limit of {limit:g}."
    )
    if outcome == "undecided":
        reason += " Raise --episodes."
    return RuleResult(rule="max-gap", outcome=outcome, reason=reason, value=gap.mean, limit=limit)


def _vram(rule: str, what: str, used_bytes: float | None, limit: float) -> RuleResult:
    if not used_bytes:
        reason = "No GPU memory was measured. Run this gate with --device cuda."
        return RuleResult(rule=rule, outcome="undecided", reason=reason, limit=limit)
    return _at_most(rule, what, used_bytes / MEGABYTE, limit, " MB")
