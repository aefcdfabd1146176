"""The report: one HTML file that needs nothing else."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from operator import attrgetter
from pathlib import PurePath
from typing import Any

from evalsvc.analysis.diagnostics.findings import TITLES, units_known
from evalsvc.report import theme
from evalsvc.report.pages import environment, unbroken_flags
from evalsvc.report.series import comparable_groups, series_charts
from evalsvc.report.wording import prediction_name, return_unit, rules
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Detail:
    """A run that is shown in full."""

    run: Run
    charts: Mapping[str, str]
    """Data URIs, by the chart's name."""
    explored: Sequence[Mapping[str, Any]]
    largest_overestimate: tuple[int, int] | None
    """The place in `explored` of the episode that has the run's, and the step."""


@dataclass(frozen=True, slots=True)
class Served:
    """How a server makes a report one of its pages. The defaults are for a file."""

    advice: Callable[[str], str] = str
    """Rewords what was written for the command line."""
    home: str = ""
    run_pages: str = ""
    """With a run's id after it, the address of that run's page."""


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def run_title(run: Run) -> str:
    return f"{PurePath(run.checkpoint.path).name} on {run.protocol.env_id}"


def ranked_groups(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs of each task, best first. Of equal means, the later run comes first."""
    rank = attrgetter("score.mean", "created_at")
    return [sorted(group, key=rank, reverse=True) for group in comparable_groups(runs)]


def render(
    runs: Sequence[Run],
    details: Sequence[Detail],
    verdicts: Mapping[str, Verdict],
    by: Sequence[str],
    served: Served,
) -> str:
    """`verdicts` holds the latest gate of each run that has one, by run id."""
    with theme.themed():
        series = [
            (
                group[0],
                any(run.score.cut_short for run in group),
                *(data_uri(theme.encode(figure)) for figure in both),
            )
            for group in comparable_groups(runs)
            for both in zip(
                series_charts(group, by), series_charts(group, by, narrow=True), strict=True
            )
        ]
    findings = defaultdict(list)
    for run in runs:
        for finding in run.findings:
            findings[finding.code].append((run, finding))
    envs = sorted({run.protocol.env_id for run in runs})
    where = envs[0] if len(envs) == 1 else f"{len(envs)} environments"
    script = files("evalsvc.report").joinpath("templates/explorer.js").read_text("utf-8")
    template = environment().get_template("report.html")
    return template.render(
        title=run_title(runs[0]) if len(runs) == 1 else f"{len(runs)} runs on {where}",
        runs=runs,
        ranked=ranked_groups(runs),
        served=served,
        advice=lambda text: unbroken_flags(served.advice(text)),
        unbroken_flags=unbroken_flags,
        series=series,
        details=details,
        verdicts=verdicts,
        findings=findings,
        finding_titles=TITLES,
        run_title=run_title,
        return_unit=return_unit,
        rules=rules,
        prediction_name=prediction_name,
        units_known=units_known,
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
