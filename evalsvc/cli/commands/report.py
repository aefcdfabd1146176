"""`evalsvc report`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import PATH, db_option, own_env_options, tag_option


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1)
@click.option("-o", "--output", type=PATH, metavar="FILE", default="report.html", show_default=True)
@click.option("--all", "every", is_flag=True, help="The latest run of every stored checkpoint.")
@tag_option("Only runs with this tag; with no RUN, as --all.")
@click.option(
    "--by",
    metavar="KEY",
    multiple=True,
    help="Draw one curve for each value of this tag; repeat for more. [default: algorithm]",
)
@click.option(
    "--episode",
    "episodes",
    type=int,
    metavar="K",
    multiple=True,
    help="One for the explorer; repeat for more. [default: up to four notable ones]",
)
@own_env_options
@db_option
def report(runs: tuple[str, ...], output: Path, every: bool, **options: Any) -> None:
    """Write findings, charts and an explorer as offline HTML.

    Each RUN is a run id, a unique prefix of one, or `latest`.
    """
    if bool(runs) == every and (every or not options["tags"]):
        raise click.UsageError("Name one or more runs, such as `latest`, or give --all or --tag.")
    from evalsvc.api import report as api
    from evalsvc.report.wording import size

    api.report(runs or api.every_run(options["db"], options["tags"]), output, **options)
    click.echo(f"Wrote {output} ({size(output.stat().st_size)})", err=True)
