"""A verdict as Markdown, for a pull request or a job summary."""

import re
from collections.abc import Callable, Iterable, Sequence

from evalsvc.report.wording import cut_short
from evalsvc.spec.results.verdict import Contender, Verdict

MARKS = {"pass": "✅ pass", "fail": "❌ fail", "undecided": "❔ undecided"}


def _changed_actions(one: Contender) -> str:
    parity = one.parity
    changed = round((1 - parity.action_agreement) * parity.states)
    cost = f", giving up at most {parity.max_changed_action_gap or 0:.3g} of {parity.preference}"
    return f"{changed} of {parity.states}{cost if changed else ''}"


FIGURES: dict[str, Callable[[Contender], str]] = {
    "Checkpoint": lambda one: one.checkpoint.path,
    "Precision": lambda one: f"{one.precision} ({one.parity.compute_type} on {one.device})",
    "Mean score": lambda one: (
        f"{one.score_mean:.5g} over {one.episodes:,} episode{'s' * (one.episodes > 1)}"
        f"{cut_short(one.cut_short)}"
    ),
    "Largest error": lambda one: f"{one.parity.max_abs_error:.3g}",
    "Actions changed": _changed_actions,
    "Median action gap": lambda one: f"{one.parity.median_action_gap:.3g}",
    "Size": lambda one: f"{one.size_bytes / 1e3:,.0f} kB",
    "Latency, p50": lambda one: (
        "not measured now" if one.latency_p50_ms is None else f"{one.latency_p50_ms:.3g} ms"
    ),
    "Run": lambda one: one.run_id + ", its model played again" * one.played_again,
}
_OF_A_MODEL = ("Precision", "Largest error", "Actions changed", "Median action gap", "Size")


def side_by_side(verdict: Verdict) -> list[list[str]]:
    """The candidate's and the baseline's figures, under a header row."""
    contenders = [verdict.candidate, *([verdict.baseline] if verdict.baseline else [])]
    header = ["", "Candidate", "Baseline"][: len(contenders) + 1]

    def shown(name: str, one: Contender) -> str:
        return FIGURES[name](one) if one.parity.states or name not in _OF_A_MODEL else "no model"

    return [header, *([name, *(shown(name, one) for one in contenders)] for name in FIGURES)]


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
