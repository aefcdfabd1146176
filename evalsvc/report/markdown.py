"""A verdict as Markdown, for a pull request or a job summary."""

import re
from collections.abc import Callable, Iterable, Sequence

from evalsvc.report.wording import cut_short
from evalsvc.spec.results.verdict import Contender, Verdict

MARKS = {"pass": "✅ pass", "fail": "❌ fail", "undecided": "❔ undecided"}


def _changed_actions(side: Contender) -> str:
    parity = side.parity
    changed = round((1 - parity.action_agreement) * parity.states)
    cost = f", giving up at most {parity.max_changed_action_gap or 0:.3g} of {parity.preference}"
    return f"{changed} of {parity.states}{cost if changed else ''}"


FIGURES: dict[str, Callable[[Contender], str]] = {
    "Checkpoint": lambda side: side.checkpoint.path,
    "Precision": lambda side: f"{side.precision} ({side.parity.compute_type} on {side.device})",
    "Mean score": lambda side: (
        f"{side.score_mean:.5g} over {side.episodes:,} episode{'s' * (side.episodes > 1)}"
        f"{cut_short(side.cut_short)}"
    ),
    "Largest error": lambda side: f"{side.parity.max_abs_error:.3g}",
    "Actions changed": _changed_actions,
    "Median action gap": lambda side: f"{side.parity.median_action_gap:.3g}",
    "Size": lambda side: f"{side.size_bytes / 1e3:,.0f} kB",
    "Latency, p50": lambda side: (
        "not measured now" if side.latency_p50_ms is None else f"{side.latency_p50_ms:.3g} ms"
    ),
    "Run": lambda side: side.run_id + ", its model played again" * side.played_again,
}
_OF_A_MODEL = ("Precision", "Largest error", "Actions changed", "Median action gap", "Size")


def side_by_side(verdict: Verdict) -> list[list[str]]:
    """The candidate's and the baseline's figures, under a header row."""
    sides = [verdict.candidate, *([verdict.baseline] if verdict.baseline else [])]
    header = ["", "Candidate", "Baseline"][: len(sides) + 1]

    def shown(name: str, side: Contender) -> str:
        return FIGURES[name](side) if side.parity.states or name not in _OF_A_MODEL else "no model"

    return [header, *([name, *(shown(name, side) for side in sides)] for name in FIGURES)]


def markdown_summary(verdict: Verdict) -> str:
    rules = [[rule.rule, MARKS[rule.outcome], rule.reason] for rule in verdict.rules]
    sections = [
        f"### {as_text(verdict.headline)}",
        as_table([["Rule", "Outcome", "Reason"], *rules]),
        as_table(side_by_side(verdict)),
        "\n".join(f"    {line}" for line in verdict.command.splitlines()),
    ]
    return "\n\n".join(sections) + "\n\n"


def as_table(rows: Sequence[Iterable[str]]) -> str:
    cells = [[as_text(cell) for cell in row] for row in rows]
    cells.insert(1, ["---"] * len(cells[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def as_text(words: str) -> str:
    """Paths and rule names stay text: no link, tag, emphasis or new cell."""
    return re.sub(r"([\\`*_\[\]<>|~&#@$])", r"\\\1", " ".join(words.split()))
