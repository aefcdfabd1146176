"""`evalsvc select`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalsvc.cli.columns import echo_columns
from evalsvc.cli.options import checkpoint_path, evaluate_options, given, json_option
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.spec.results.selection import Selection

ROWS_SHOWN = 10


@click.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True, type=checkpoint_path)
@evaluate_options
@json_option
def select(checkpoints: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Find the best of many checkpoints, playing few episodes of the weak ones.

    Each CKPT is a file or a folder of them. The winner is then evaluated on fresh seeds.
    """
    from evalsvc.api.select import select

    with progress_bar() as progress:
        selection = select(checkpoints, progress=progress, **given(options))
    if as_json:
        click.echo(selection.model_dump_json())
    else:
        _show(selection)
    for path, cause in selection.failures.items():
        click.echo(f"Error: {path} took no part. {cause}", err=True)
    if selection.failures:
        raise click.exceptions.Exit(BadInput.exit_code)


def _show(selection: "Selection") -> None:
    from evalsvc.cli.summary import with_interval
    from evalsvc.report.wording import cut_short, number
    from evalsvc.spec.results.score import CUT_SHORT

    score, race = selection.score, selection.race
    cut = f", {CUT_SHORT}" * bool(score.cut_short)
    click.secho(f"The best is {selection.winner}", bold=True)
    echo_columns(
        [
            (
                "Score",
                f"{with_interval(score.mean, score.ci_low, score.ci_high)} on fresh seeds{cut}",
            ),
            ("Run", selection.run_id),
            ("Played", f"{selection.episodes_played:,} episodes, {selection.steps_played:,} steps"),
            ("Not told apart", ", ".join(selection.tied) or "none"),
        ]
    )
    if race:
        click.echo("\nIn the race, where the leaders' scores are partly luck:")
        rows = [
            (one.path, str(one.episodes), number(one.score_mean) + cut_short(one.cut_short))
            for one in race[:ROWS_SHOWN]
        ]
        echo_columns([("Checkpoint", "Episodes", "Score"), *rows])
    if len(race) > ROWS_SHOWN:
        click.echo(f"  and {len(race) - ROWS_SHOWN} more; --json lists them")
    for note in selection.notes:
        click.echo(note)
