"""How figures are written for people. A missing one is a dash."""

import math
from collections.abc import Sequence

from rich.filesize import decimal

from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.env_kwargs import kwargs_texts
from evalsvc.spec.numbers import MISSING, number
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import CUT_SHORT
from evalsvc.spec.results.verdict import Verdict

__all__ = ["MISSING", "number"]
_AFTER_A_FAILED = {
    "min-score": "Train it for longer, or gate another checkpoint.",
    "max-drop": "Keep the baseline, and see where the two differ with evalsvc compare.",
    "max-gap": "See where it expects too much, at the explorer's largest overestimate.",
    "max-error": "Use a higher --precision, or check that the limit suits the size of the outputs.",
    "min-agreement": "Use a higher --precision, or check the --reference.",
    "min-info": "Train it for longer, or gate another checkpoint.",
    "max-info": "Train it for longer, or gate another checkpoint.",
    "golden": "Train it on the states that it gets wrong, or gate another checkpoint.",
    "max-latency": "Use a smaller network, a lower --precision or a faster machine.",
    "max-ram": "Use a smaller network or fewer --workers.",
    "max-vram": "Use a smaller network or a lower --precision.",
    "max-model-vram": "Use a smaller network or a lower --precision.",
}


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share * 100:,.1f}%".replace(".0%", "%")


def size(count: int | None) -> str:
    return MISSING if count is None else decimal(count)


def interval(low: float | None, high: float | None) -> str:
    return MISSING if low is None else f"{number(low)} to {number(high)}"


def cut_short(episodes: int) -> str:
    """What follows a score, if a cap ended so many of its episodes before the game did."""
    return f", {episodes:,} {CUT_SHORT}" if episodes else ""


def return_unit(training: TrainingFacts) -> str:
    """The axis label of anything in Q's units."""
    return "Discounted clipped reward" if training.reward_clip else "Discounted reward"


def prediction_name(run: Run) -> str:
    """What the gap compares with the realised return."""
    return "V" if run.model.head.kind == "policy" else "Q"


def unknown_returns(mc_return: Sequence[float]) -> str:
    """Why an episode's line of realised returns stops short, to follow a label; or nothing."""
    known = sum(map(math.isfinite, mc_return))
    if known == len(mc_return):
        return ""
    if not known:
        return " (no return is known)"
    return f" (the step cap hides the return from step {known:,})"


def after_gate(verdict: Verdict) -> str:
    """The next step after a gate that did not pass."""
    if verdict.outcome == "undecided":
        return "Do not ship it yet. Do what each undecided rule asks, and gate it again."
    steps = (
        _AFTER_A_FAILED.get(rule.rule.partition(" ")[0], "See why its query is false.")
        for rule in verdict.rules
        if rule.outcome == "fail"
    )
    return " ".join(["Do not ship this checkpoint.", *dict.fromkeys(steps)])


def rules(protocol: Protocol) -> str:
    parts = kwargs_texts(protocol.env_kwargs)
    parts += [f"epsilon {protocol.epsilon:g}", f"at most {protocol.max_steps:,} steps"]
    if atari := protocol.atari:
        parts += [f"sticky {atari.sticky_prob:g}", f"no-ops {atari.noop_max}"]
        parts += [f"serve {atari.serve}"]
    parts += filter(
        None, [protocol.risk, "noisy" * protocol.noisy, "masked" * protocol.action_mask]
    )
    if protocol.simulations is not None:
        parts.append(f"{protocol.simulations} simulations")
    return ", ".join(parts + ["sampled"] * protocol.sample)
