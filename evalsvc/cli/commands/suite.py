"""`evalsvc suite`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.columns import echo_columns
from evalsvc.cli.options import PATH, evaluate_options, given, json_option
from evalsvc.cli.progress import progress_bar


@click.command()
@click.argument("folder", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Write tables and figures here.")
@click.option("--layout", metavar="PATTERN", help="Such as '{algorithm}/{env}/{seed}'.")
@click.option(
    "--scale",
    "scales",
    type=(str, float, float),
    metavar="ENV LOW HIGH",
    multiple=True,
    help="The scores that count as 0 and 1 in that game.",
)
@click.option("--final", is_flag=True, help="Only each run's last checkpoint, and so no curves.")
@evaluate_options
@json_option
def suite(
    folder: Path, scales: tuple[tuple[str, float, float], ...], as_json: bool, **options: Any
) -> None:
    """Compare algorithms over games and training seeds, for a paper.

    FOLDER holds the training runs. Run it again to go on from what had finished.
    """
    from evalsvc.api.suites.evaluate_suite import suite as evaluate_suite

    by_game = {game: (low, high) for game, low, high in scales}
    with progress_bar() as progress:
        result = evaluate_suite(folder, scales=by_game, progress=progress, **given(options))
    if as_json:
        return click.echo(result.model_dump_json())
    tables = result.tables()
    for table in tables.values():
        echo_columns(table.cells())
        click.echo()
    click.echo(tables["aggregates"].caption)
