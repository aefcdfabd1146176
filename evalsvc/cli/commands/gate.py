"""`evalsvc gate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from evalsvc.cli.options import (
    PATH,
    checkpoint_path,
    evaluate_options,
    info_limit_option,
    json_option,
    option,
    step_option,
    together,
)
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.spec.results.verdict import Verdict

COLOURS = {"pass": "green", "fail": "red", "undecided": "yellow"}


rule_options = together(
    option("--config", "FILE.toml", "Rules and options; flags win.", PATH),
    option("--min-score", "X", "The lowest true mean score.", float),
    option("--baseline", "CKPT|RUN|FILE.json", "What --max-drop is measured from."),
    option("--max-drop", "D", "In points (2.5) or percent of the baseline (10%)."),
    option("--alpha", "A", "A score rule's error rate. [default: 0.05]", float),
    option("--max-error", "E", "Of Q, on states from real play.", float),
    option("--min-agreement", "A", "Of greedy actions, from 0 to 1.", float),
    option(
        "--reference",
        "CKPT",
        "For error and agreement. [default: the candidate's own weights in float64]",
        checkpoint_path,
    ),
    info_limit_option("min", "The lowest true mean of this key of info."),
    info_limit_option("max", "The highest."),
    option("--golden", "FILE", "States with expected or forbidden actions.", PATH),
    option("--max-gap", "G", "Of the overestimation gap.", float),
    option("--max-latency-ms", "MS", "Of one state, at p95.", float),
    option("--max-ram-mb", "MB", "Peak, over all processes.", float),
    option("--max-vram-mb", "MB", "Peak GPU memory.", float),
    option("--max-model-vram-mb", "MB", "The model's share of that.", float),
    click.option(
        "--sql", metavar="QUERY", multiple=True, help="Must select true; may use $run_id."
    ),
)


def typed_options(ctx: click.Context, options: dict[str, Any]) -> dict[str, Any]:
    """Only what was typed, so that no flag's default overrides the config file."""
    return {
        name: value
        for name, value in options.items()
        if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT
    }


@click.command()
@click.argument("checkpoint", metavar="CKPT", type=checkpoint_path)
@rule_options
@evaluate_options
@step_option
@option("--junit", "FILE", "Write JUnit XML.", PATH)
@option("--markdown", "FILE", "Append a Markdown summary.", PATH)
@json_option
@click.pass_context
def gate(
    ctx: click.Context,
    /,
    checkpoint: Path,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Pass or fail a checkpoint, with a known error rate.

    A score rule plays only until it knows. Exit status: 0 pass, 1 fail, 3 undecided.
    """
    from evalsvc.api.gate import gate as gate_checkpoint
    from evalsvc.report.junit import junit_xml
    from evalsvc.report.markdown import markdown_summary

    for file in filter(None, (junit, markdown)):
        if file.is_dir():
            raise BadInput(f"{file} is a folder. Give --junit and --markdown a file's name.")
        if any(parent.is_file() for parent in file.parents):
            raise BadInput(f"{file} leads through a file. Check --junit and --markdown.")
    with progress_bar() as progress:
        verdict = gate_checkpoint(checkpoint, progress=progress, **typed_options(ctx, options))
    if as_json:
        click.echo(verdict.model_dump_json())
    else:
        show_verdict(verdict)
    # A job summary is shared by a job's steps, so Markdown is appended.
    for path, mode, render in ((junit, "w", junit_xml), (markdown, "a", markdown_summary)):
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, encoding="utf-8") as output:
                output.write(render(verdict))
    ctx.exit(verdict.exit_code)


def show_verdict(verdict: "Verdict") -> None:
    from evalsvc.cli.columns import echo_columns
    from evalsvc.report.markdown import side_by_side

    click.secho(verdict.headline, bold=True)
    for rule in verdict.rules:
        mark = click.style(f"{rule.outcome.upper():<9}", fg=COLOURS[rule.outcome])
        click.echo(f"  {mark} {rule.rule}: {rule.reason}")
    click.echo()
    echo_columns([*side_by_side(verdict), ["Verdict", verdict.verdict_id]])
