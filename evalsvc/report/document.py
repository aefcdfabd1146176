"""The report: one HTML file that needs nothing else."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from evalsvc.analysis.diagnostics.findings import TITLES, unchecked
from evalsvc.report import theme
from evalsvc.report.pages import environment
from evalsvc.report.series import comparable_groups, series_charts
from evalsvc.report.wording import return_unit, rules
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Detail:
    """A run that is shown in full."""

    run: Run
    charts: Mapping[str, str]
    """Data URIs, by the chart's name."""
    explored: Sequence[Mapping[str, Any]]


def data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def run_title(run: Run) -> str:
    return f"{PurePath(run.checkpoint.path).name} on {run.protocol.env_id}"


def render(
    runs: Sequence[Run],
    details: Sequence[Detail],
    verdicts: Mapping[str, Verdict],
    by: Sequence[str] = (),
) -> str:
    """`verdicts` holds the latest gate of each run that has one, by run id."""
    groups = comparable_groups(runs)
    with theme.themed():
        series = [
            (group[0], any(run.score.cut_short for run in group), data_uri(theme.encode(figure)))
            for group in groups
            for figure in series_charts(group, by)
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
        groups=groups,
        series=series,
        details=details,
        verdicts=verdicts,
        findings=findings,
        finding_titles=TITLES,
        run_title=run_title,
        return_unit=return_unit,
        rules=rules,
        unchecked=unchecked,
        script=script,
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
