"""`evalsvc sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalsvc.cli.columns import echo_columns
from evalsvc.cli.options import checkpoint_path, evaluate_options, given, json_option
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.spec.results.sweep import Sweep


@click.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True, type=checkpoint_path)
@click.option(
    "--grid",
    metavar="KEY=V1,V2,...",
    multiple=True,
    required=True,
    help="The values of one argument of the environment. Repeat for every combination.",
)
@evaluate_options
@json_option
def sweep(
    checkpoints: tuple[Path, ...], grid: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Evaluate at each point of a grid of environment arguments, and print a table."""
    from evalsvc.api.sweep import sweep as sweep_grid
    from evalsvc.spec.env_kwargs import parse_grid

    with progress_bar() as progress:
        result = sweep_grid(checkpoints, parse_grid(grid), progress=progress, **given(options))
    if as_json:
        click.echo(result.model_dump_json())
    else:
        _show(result)
    if errors := [row.error for row in result.rows if row.error]:
        raise BadInput(f"{len(errors)} of {len(result.rows)} rows have no run. {errors[0]}")


def _show(result: "Sweep") -> None:
    from evalsvc.cli.summary import info_text, with_interval
    from evalsvc.report.wording import MISSING, cut_short
    from evalsvc.spec.env_kwargs import value_text

    keys = sorted({key for row in result.rows for key in row.info})
    table = [["Checkpoint", *result.rows[0].point, "Score", *keys, "Run"]]
    for row in result.rows:
        cells = [row.checkpoint, *map(value_text, row.point.values()), "failed"]
        if score := row.score:
            cells[-1] = with_interval(score.mean, score.ci_low, score.ci_high)
            cells[-1] += cut_short(score.cut_short)
        cells += [info_text(row.info[k], row.episodes) if k in row.info else MISSING for k in keys]
        table.append([*cells, row.run_id or MISSING])
    echo_columns(table)
