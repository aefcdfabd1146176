"""`evalsvc replay`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import PATH, db_option, own_env_options


@click.command()
@click.argument("run")
@click.option("-o", "--output", type=PATH, metavar="FILE", required=True, help="An .mp4 or .gif.")
@click.option("--episode", type=int, metavar="K", default=0, show_default=True, help="From 0.")
@click.option("--start", type=int, metavar="T", default=0, help="The first step to show.")
@click.option("--stop", type=int, metavar="T", help="The step before which to stop.")
@click.option(
    "--every", type=int, metavar="N", help="Show every Nth step. [default: 1; a long GIF, more]"
)
@click.option("--fps", type=float, help="Frames a second. [default: Atari's own speed, else 30]")
@own_env_options
@db_option
def replay(run: str, output: Path, **options: Any) -> None:
    """Film an episode beside live Q bars and a trace of V.

    RUN is a run id, a unique prefix of one, or `latest`.
    """
    from evalsvc.api import replay as api

    steps, fps = api.replay(run, output, **options)
    skipping = f", one in {steps.step}" if steps.step > 1 else ""
    click.echo(
        f"Wrote {output}: steps {steps[0]} to {steps[-1]}{skipping}, {len(steps) / fps:.1f} s",
        err=True,
    )
