"""`evalsvc watch`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.commands.gate import rule_options, show_verdict, typed_options
from evalsvc.cli.options import PATH, evaluate_options, json_option
from evalsvc.cli.progress import progress_bar
from evalsvc.system.errors import BadInput

WORST_FIRST = (1, 2, 3, 0)


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--once", is_flag=True, help="Stop when DIR holds nothing new.")
@click.option(
    "--settle",
    metavar="SECONDS",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long a file must stand still before it is read.",
)
@evaluate_options
@rule_options
@json_option
@click.pass_context
def watch(
    ctx: click.Context, /, folder: Path, once: bool, settle: float, as_json: bool, **options: Any
) -> None:
    """Evaluate or gate each checkpoint that lands in DIR.

    It gates when given a rule. It runs until Ctrl-C, and after a restart skips what the store
    already holds. With --once, the exit status is the worst of all in DIR: 1 failed,
    2 unreadable, 3 undecided.
    """
    from evalsvc.api.evaluate import Failure
    from evalsvc.api.watch import AlreadyDone
    from evalsvc.api.watch import watch as follow
    from evalsvc.cli.summary import show_run
    from evalsvc.spec.results.run import Run
    from evalsvc.spec.results.verdict import Verdict
    from evalsvc.store.evidence import record_id

    statuses: dict[str, int] = {}
    with progress_bar() as progress:
        given = typed_options(ctx, options)
        for result in follow(folder, once=once, settle=settle, progress=progress, **given):
            if isinstance(result, Failure):
                statuses[str(result.path)] = result.error.exit_code
                click.echo(f"Error: {result.message}", err=True)
                if not once:
                    click.echo("It will be read again if it changes.", err=True)
            elif isinstance(result, AlreadyDone):
                earlier = result.earlier
                statuses[str(result.path)] = (
                    earlier.exit_code if isinstance(earlier, Verdict) else 0
                )
                word = earlier.outcome if isinstance(earlier, Verdict) else "done"
                click.echo(f"{result.path}: {word} before, as {record_id(earlier)}", err=True)
            else:
                if isinstance(result, Run):
                    statuses[result.checkpoint.path] = 0
                else:
                    statuses[result.candidate.checkpoint.path] = result.exit_code
                if as_json:
                    click.echo(result.model_dump_json())
                elif isinstance(result, Run):
                    show_run(result)
                else:
                    show_verdict(result)
    if not statuses:
        raise BadInput(f"{folder} holds no checkpoints. Leave --once out to wait for them.")
    ctx.exit(min(statuses.values(), key=WORST_FIRST.index))
