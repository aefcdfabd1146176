"""A study's results as Markdown and CSV."""

import csv
import io
from collections.abc import Iterator, Sequence

from evalsvc_trainer.study_results import Row, StudyResult, Summary

from evalsvc.report.markdown import as_table, as_text
from evalsvc.report.wording import MISSING, interval, number
from evalsvc.spec.comparison import Estimate

HEADINGS = {
    "score": "Last score",
    "curve_area": "Area under the curve",
    "gap": "Gap",
    "exact_gap": "Exact gap",
    "steps_per_second": "Training steps/s",
    "ram_mb": "RAM, MB",
}
KEY = (
    "Means over training seeds, with 95% intervals. The area under the curve is the mean score of "
    "all saved steps. The gap is Q less the realised return, and the exact gap Q less Q*, both at "
    "the last step. Differences are paired by seed. Cells that train at once slow each other."
)


def summary_page(result: StudyResult) -> str:
    sections = [f"# {as_text(result.title)}", KEY]
    for env in dict.fromkeys(summary.env for summary in result.summaries):
        summaries = [summary for summary in result.summaries if summary.env == env]
        sections += [f"## {as_text(env)}", as_table(list(_table(summaries)))]
    chances = [
        [comparison.games[0], one.group, one.over, _cell(one.probability)]
        for comparison in result.comparisons
        for one in comparison.improvements
        if one.over == comparison.groups[0].name
    ]
    if chances:
        header = ["Game", "Variant", "Against", "Chance that a run scores higher"]
        sections += ["## Probability of improvement", as_table([header, *chances])]
    if result.failures:
        sections += ["## Cells with no result, which the figures above lack"]
        sections += ["\n".join(f"- {as_text(failure)}" for failure in result.failures)]
    return "\n\n".join(sections) + "\n"


def results_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Row.model_fields), lineterminator="\n")
    writer.writeheader()
    writer.writerows(row.model_dump() for row in rows)
    return text.getvalue()


def _table(summaries: Sequence[Summary]) -> Iterator[list[str]]:
    names = [name for name in HEADINGS if any(name in summary.measures for summary in summaries)]
    yield ["Variant", "Seeds", *(HEADINGS[name] for name in names)]
    for summary in summaries:
        yield [
            summary.variant,
            str(summary.seeds),
            *(_cell(summary.measures.get(n)) for n in names),
        ]
    for summary in summaries[1:]:
        label = f"{summary.variant} less {summaries[0].variant}"
        yield [label, "", *(_cell(summary.differences.get(name)) for name in names)]


def _cell(estimate: Estimate | None) -> str:
    if estimate is None:
        return MISSING
    spread = "" if estimate.ci_low is None else f" ({interval(estimate.ci_low, estimate.ci_high)})"
    return number(estimate.value) + spread
