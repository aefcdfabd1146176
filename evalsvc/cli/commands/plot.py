"""`evalsvc plot`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import PATH, db_option, json_option, own_env_options

MOMENTS = ("action-gap", "overestimate", "life-lost", "surprise")


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=PATH, metavar="FILE", help="A .png, .svg, .pdf or .json file.")
@click.option("--episode", type=int, metavar="K", help="[default: 0 with --step, else any]")
@click.option("--step", type=int, metavar="T", help="From 0.")
@click.option(
    "--at",
    type=click.Choice(MOMENTS, case_sensitive=False),
    help="Choose the state instead: the largest action gap, overestimate or TD error, or just "
    "before a lost life. [default: action-gap]",
)
@click.option("--saliency", is_flag=True, help="Show what V and the greedy advantage depend on.")
@click.option("--column", is_flag=True, help="A shorter figure, as wide as a paper's column.")
@own_env_options
@db_option
@json_option
def plot(run: str, output: Path | None, as_json: bool, **options: Any) -> None:
    """Draw one state: the frame, V, A and Q.

    RUN is a run id, a unique prefix of one, or `latest`.
    """
    if output is None and not as_json:
        raise click.UsageError("Give -o FILE for the figure, --json for its numbers, or both.")
    from evalsvc.api import plot as api

    belief = api.plot(run, output, **options)
    if as_json:
        click.echo(belief.model_dump_json())
    if output:
        why = f" ({belief.chosen_as})" if belief.chosen_as else ""
        click.echo(f"Wrote {output}: episode {belief.episode}, step {belief.step}{why}", err=True)
