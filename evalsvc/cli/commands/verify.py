"""`evalsvc verify`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import PATH, db_option, given, json_option, reading_options, workers_option

COLOURS = {"ok": "green", "mismatch": "red", "skipped": "yellow"}


@click.command()
@click.argument("source", metavar="RUN|FILE.json")
@click.option("--checkpoint", metavar="FILE", type=PATH, help="Where it is now, if it has moved.")
@reading_options
@workers_option
@db_option
@json_option
def verify(source: str, checkpoint: Path | None, as_json: bool, **options: Any) -> None:
    """Check a run's hashes and replay it in stock Gymnasium.

    Exit status: 0 no mismatch, 1 a mismatch, of which the first is named.
    """
    from evalsvc.api.verify import verify as verify_source

    result = verify_source(source, checkpoint=checkpoint, **given(options))
    if as_json:
        click.echo(result.model_dump_json())
    else:
        skipped = sum(check.status == "skipped" for check in result.checks)
        partly = f"has no mismatch, but {skipped} of its checks could not be made"
        outcome = "has a mismatch" if result.mismatch else partly if skipped else "is verified"
        click.secho(f"{source} {outcome}", bold=True)
        for check in result.checks:
            mark = click.style(f"{check.status.upper():<9}", fg=COLOURS[check.status])
            click.echo(f"  {mark} {check.name}: {check.detail}")
    if result.mismatch:
        raise click.exceptions.Exit(1)
