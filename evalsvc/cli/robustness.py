"""`evalsvc evaluate --robustness`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from evalsvc.api.evaluate import Failure
from evalsvc.api.robustness import robustness
from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.cli.progress import progress_bar
from evalsvc.cli.summary import show_findings
from evalsvc.report.wording import cut_short, interval, number
from evalsvc.spec.results.robustness import Robustness
from evalsvc.system.errors import BadInput

ROW = "  {:<15} {:>8}  {:<18} {:>8} {:>8}  {}"


def show_robustness(checkpoints: Sequence[Path], options: dict[str, Any], as_json: bool) -> None:
    failed = False
    for path in find_checkpoints(checkpoints):
        try:
            with progress_bar() as progress:
                result = robustness(path, progress=progress, **options)
        except BadInput as error:
            failed = True
            click.echo(f"Error: {Failure(path, error).message}", err=True)
            continue
        if as_json:
            click.echo(result.model_dump_json())
        else:
            _show_table(result)
    if failed:
        raise click.exceptions.Exit(BadInput.exit_code)


def _show_table(result: Robustness) -> None:
    protocol = result.conditions[0].protocol
    click.secho(f"{result.checkpoint.path} on {protocol.env_id}", bold=True)
    click.echo(ROW.format("Played with", "Score", "95% interval", "Episodes", "Distinct", "Run"))
    for condition in result.conditions:
        score = condition.score
        figures = number(score.mean), interval(score.ci_low, score.ci_high)
        counts = condition.episodes, score.distinct_episodes
        click.echo(
            ROW.format(condition.name, *figures, *counts, condition.run_id)
            + cut_short(score.cut_short)
        )
    if protocol.atari is None:
        click.echo("  No-op starts and sticky actions exist only in Atari games.")
    show_findings(result.findings)
