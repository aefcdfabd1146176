"""How a figure is written for people, in findings and everywhere else."""

import math

MISSING = "\N{EN DASH}"


def number(value: float | None, digits: int = 4) -> str:
    """To `digits` significant digits, but never dropping a whole one."""
    if value is None or not math.isfinite(value):
        return MISSING
    whole = isinstance(value, int) or abs(value) >= 10 ** (digits - 1)
    return f"{value:,.0f}" if whole else f"{value:.{digits}g}"
