"""A study's results as Markdown, CSV, figures and a report."""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from evalsvc_trainer.study.file import file_name
from evalsvc_trainer.study.results import HEADINGS, Row, StudyResult, Summary

from evalsvc.report.markdown import as_table, as_text
from evalsvc.report.wording import MISSING, interval, number
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.run import Run
from evalsvc.store.errors import writing_to
from evalsvc.system.files import atomic_path

KEY = (
    "Means over training seeds, with 95% intervals where the seeds differ. Every seed plays the "
    "same episodes, so the intervals leave out those episodes' luck. The area under the curve is "
    "the mean score of all saved steps; the rest is at the last step. The gap is Q less the "
    "realised return, and the exact gap Q less Q\\*. A figure that any seed lacks is left out. "
    "Differences are paired by seed. Speed depends on the machine and on what else it was running."
)


def write_summary(folder: Path, result: StudyResult) -> StudyResult:
    write_text(folder / "summary.md", summary_page(result))
    write_text(folder / "results.csv", results_csv(result.rows))
    return result


def write_figures(folder: Path, result: StudyResult, runs: Sequence[Run]) -> None:
    from evalsvc_trainer.study.curves import curves_png

    from evalsvc.report.document import Served, render

    for env, rows in _curves(result).items():
        write_bytes(folder / f"{file_name(env)}.png", curves_png(rows))
    if len(runs) > 1:  # a lone run's page would need its states
        write_text(folder / "report.html", render(runs, (), {}, (), Served()))


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def summary_page(result: StudyResult) -> str:
    progress = f"{sum(result.machines.values())} of {result.cells} cells are done."
    if result.machines:
        counts = "; ".join(f"{count} on {name}" for name, count in result.machines.items())
        progress += f" Trained: {as_text(counts)}."
    sections, drawn = [f"# {as_text(result.title)}", progress, KEY], _curves(result)
    for env in dict.fromkeys(summary.env for summary in result.summaries):
        summaries = [summary for summary in result.summaries if summary.env == env]
        sections += [f"## {as_text(env)}", as_table(list(_table(summaries)))]
        if chances := [[one.variant, _cell(one.improvement)] for one in summaries[1:]]:
            header = ["Variant", f"Chance that a run outscores one of {summaries[0].variant}"]
            sections.append(as_table([header, *chances]))
        if env in drawn:
            sections.append(f"![Each measure against training step]({file_name(env)}.png)")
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


def _curves(result: StudyResult) -> dict[str, list[Row]]:
    """The rows of each env that has more than one saved step."""
    envs: dict[str, list[Row]] = {}
    for row in result.rows:
        envs.setdefault(row.env, []).append(row)
    return {env: rows for env, rows in envs.items() if len({row.step for row in rows}) > 1}


def write_bytes(path: Path, content: bytes) -> None:
    with writing_to(path), atomic_path(path) as partial:
        partial.write_bytes(content)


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
    low, high = estimate.ci_low, estimate.ci_high
    differ = low is not None and high is not None and not math.isclose(low, high)
    return number(estimate.value) + (f" ({interval(low, high)})" if differ else "")
