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

__all__ = ["MISSING", "number"]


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
    return "Q" if run.model.kind == "q" else "V"


def unknown_returns(mc_return: Sequence[float]) -> str:
    """Why an episode's line of realised returns stops short, to follow a label; or nothing."""
    known = sum(map(math.isfinite, mc_return))
    if known == len(mc_return):
        return ""
    if not known:
        return " (no return is known)"
    return f" (the step cap hides the return from step {known:,})"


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
