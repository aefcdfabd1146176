"""`evalsvc study`."""

import signal
from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import db_option, env_kwarg_option, json_option


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="For checkpoints, results and the report. [default: FILE less its suffix]",
)
@click.option("--env", metavar="[MODULE:]ID", help="The module of an env in FILE, or another env.")
@env_kwarg_option
@click.option("--workers", type=int, metavar="N", help="Cells at once. [default: all usable cores]")
@click.option("--cluster", metavar="ADDRESS", help="Train and play on this Dask cluster.")
@click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"], case_sensitive=False), default="auto"
)
@db_option
@json_option
def study(file: Path, as_json: bool, **options: Any) -> None:
    """Train, evaluate and compare a grid of algorithms, games and seeds.

    Run it again to go on from where it stopped.
    """
    from evalsvc_trainer.study.pages import summary_page
    from evalsvc_trainer.study.run import study as run_study

    from evalsvc.system.errors import BadInput

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # save, as Ctrl-C does
    try:
        result = run_study(file, **options)
    finally:
        signal.signal(signal.SIGTERM, before)
    click.echo(result.model_dump_json() if as_json else summary_page(result))
    click.echo(f"The results are in {options['out'] or file.with_suffix('')}.", err=True)
    if result.failures:
        raise BadInput(f"{len(result.failures)} cells have no result. {result.failures[0]}")
