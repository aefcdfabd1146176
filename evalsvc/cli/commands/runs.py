"""`evalsvc runs`."""

import sys
from pathlib import Path
from typing import Any

import click

from evalsvc.cli.commands.sql import csv_option, json_option, output_format
from evalsvc.cli.options import db_option, tag_option

COUNT = click.IntRange(0, 10**9)


@click.group()
def runs() -> None:
    """List, show, import and delete stored results.

    RUN is an id, the start of one, or `latest`.
    """


@runs.command("list")
@click.option("--env", help="Only environments whose id contains this.")
@click.option("--algo", "algorithm", help="Only this training algorithm.")
@click.option("--path", help="Only checkpoints whose path contains this.")
@tag_option("Only runs with this tag.")
@click.option("--by", metavar="KEY", help="Group the runs by this tag's value.")
@click.option("--limit", type=COUNT, help="At most this many.  [default: 20 in a table, else all]")
@click.option("--offset", type=COUNT, default=0, help="Skip this many of the newest.")
@db_option
@json_option
@csv_option
def list_(
    db: Path, as_json: bool, as_csv: bool, limit: int | None, offset: int, **filters: Any
) -> None:
    """List evaluations, newest first."""
    from evalsvc.api.runs import RunRow, list_runs
    from evalsvc.api.sql import write_rows
    from evalsvc.spec.tags import tags_text

    format_ = output_format(as_json, as_csv)
    if format_ != "table":
        rows = list_runs(db, limit=limit, offset=offset, **filters)
        write_rows(RunRow._fields, rows, sys.stdout, format_)
        return
    shown = 20 if limit is None else limit
    rows = list_runs(db, limit=shown + 1, offset=offset, **filters)
    if not rows:
        click.echo(f"No such runs in {db}.", err=True)
        return
    brief: list[tuple[Any, ...]] = [
        (
            row.run_id[:12],
            f"{row.created_at:%Y-%m-%d %H:%M}",
            row.env_id,
            f"{row.episodes}, {row.episodes_cut_short} cut short"
            if row.episodes_cut_short
            else row.episodes,
            row.score_mean,
            row.overestimation_gap,
            row.path,
            tags_text(row.tags),
        )
        for row in rows[:shown]
    ]
    header = ["run", "when (UTC)", "env", "episodes", "score", "gap", "path", "tags"]
    if not any(row.tags for row in rows[:shown]):
        header, brief = header[:-1], [line[:-1] for line in brief]
    if by := filters["by"]:
        header = [by, *header]
        brief = [(row.tags.get(by), *line) for row, line in zip(rows, brief, strict=False)]
    write_rows(header, brief, sys.stdout)
    if len(rows) > shown:
        click.echo(f"There are more: add --offset {offset + shown}, or raise --limit.", err=True)


@runs.command()
@click.argument("run", default="latest")
@db_option
def show(run: str, db: Path) -> None:
    """Print the evidence JSON of an evaluation, a training run or a gate."""
    from evalsvc.api.runs import evidence_files

    click.echo(evidence_files(run, db).text, nl=False)


@runs.command()
@click.argument("refs", metavar="RUN...", nargs=-1, required=True)
@click.option("--with-evidence", is_flag=True, help="Remove their evidence files too.")
@db_option
def delete(refs: tuple[str, ...], with_evidence: bool, db: Path) -> None:
    """Remove results from the store. `import` brings them back from their evidence files."""
    from evalsvc.api.runs import delete_runs

    for deleted in delete_runs(refs, db, evidence=with_evidence):
        click.echo(f"Deleted {deleted}" + (" and its evidence files" if with_evidence else ""))


@runs.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--evidence",
    type=click.Path(path_type=Path),
    help="The folder for copies of the files.  [default: beside the store]",
)
@db_option
def import_(paths: tuple[Path, ...], evidence: Path | None, db: Path) -> None:
    """Add evidence files, or folders of them, from any machine. Nothing is added twice."""
    from evalsvc.api.runs import import_evidence

    imported = import_evidence(paths, db, evidence)
    click.echo(f"Imported {len(imported.added)}; {len(imported.already_held)} already in {db}.")


@runs.command()
@click.option("--trim", is_flag=True, help="Apply the limit now, and drop models of deleted runs.")
@click.option("--clear", is_flag=True, help="As --trim, but empty it. Results stay.")
@db_option
def cache(trim: bool, clear: bool, db: Path) -> None:
    """Show the size of the episode cache. EVALSVC_CACHE_GB sets its limit."""
    from evalsvc.api.runs import cache_usage, trim_cache

    if trim or clear:
        trim_cache(db, clear=clear)
    cached, limit, models = (f"{size / 1e6:,.1f} MB" for size in cache_usage(db))
    click.echo(f"Cache: {cached} of at most {limit}. Kept models: {models}.")
