"""How figures are written for people. A missing one is a dash."""

import math

from rich.filesize import decimal

from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.protocol import Protocol

MISSING = "\N{EN DASH}"


def number(value: float | None, digits: int = 4) -> str:
    """To `digits` significant digits, but never dropping a whole one."""
    if value is None or not math.isfinite(value):
        return MISSING
    whole = isinstance(value, int) or abs(value) >= 10 ** (digits - 1)
    return f"{value:,.0f}" if whole else f"{value:.{digits}g}"


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share * 100:,.1f}%".replace(".0%", "%")


def size(count: int | None) -> str:
    return MISSING if count is None else decimal(count)


def interval(low: float | None, high: float | None) -> str:
    return MISSING if low is None else f"{number(low)} to {number(high)}"


def return_unit(training: TrainingFacts) -> str:
    """The axis label of anything in Q's units."""
    return "Discounted clipped reward" if training.reward_clip else "Discounted reward"


def rules(protocol: Protocol) -> str:
    parts = [f"epsilon {protocol.epsilon:g}", f"at most {protocol.max_steps:,} steps"]
    if atari := protocol.atari:
        parts += [f"sticky {atari.sticky_prob:g}", f"no-ops {atari.noop_max}"]
        parts += [f"serve {atari.serve}"]
    parts += filter(None, [protocol.risk, "noisy" * protocol.noisy])
    return ", ".join(parts)
