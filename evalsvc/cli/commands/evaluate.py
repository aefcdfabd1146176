"""`evalsvc evaluate`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import (
    checkpoint_path,
    evaluate_options,
    given,
    json_option,
    step_option,
)
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput


@click.command()
@click.argument("checkpoints", metavar="CKPT...", nargs=-1, required=True, type=checkpoint_path)
@evaluate_options
@step_option
@click.option("--robustness", is_flag=True, help="Compare scores under each kind of randomness.")
@json_option
def evaluate(
    checkpoints: tuple[Path, ...], robustness: bool, as_json: bool, **options: Any
) -> None:
    """Play checkpoints and store score, values and costs.

    Each CKPT is a file or a folder of them. A bad file does not stop the others.
    """
    if robustness:
        from evalsvc.cli.robustness import show_robustness

        return show_robustness(checkpoints, given(options), as_json)
    from evalsvc.api.evaluate import Failure, evaluate_many
    from evalsvc.cli.summary import show_run

    failed = False
    with progress_bar() as progress:
        for result in evaluate_many(checkpoints, progress=progress, **given(options)):
            if isinstance(result, Failure):
                failed = True
                click.echo(f"Error: {result.message}", err=True)
            elif as_json:
                click.echo(result.model_dump_json())
            else:
                show_run(result, options["evidence"] or options["db"].parent)
    if failed:
        raise click.exceptions.Exit(BadInput.exit_code)
