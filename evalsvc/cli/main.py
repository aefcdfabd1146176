"""The `evalsvc` command. A subcommand's module is loaded only when it is needed."""

import gc
import logging
import os
import signal
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import click

from evalsvc import __version__
from evalsvc.system.errors import EvalsvcError, MachineError

COMMANDS = (
    *("evaluate", "gate", "compare", "verify", "inspect", "export"),
    *("sql", "runs", "plot", "replay", "report", "watch", "serve"),
)
PLUGINS = "evalsvc.commands"
INTERRUPTED = 128 + signal.SIGINT
DUCKDB_CTRL_C = "Query interrupted"


class StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *sorted(entry_points(group=PLUGINS).names, reverse=True)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command: click.Command | None = None
        if cmd_name in COMMANDS:
            command = getattr(import_module(f"evalsvc.cli.commands.{cmd_name}"), cmd_name)
        else:
            for plugin in entry_points(group=PLUGINS, name=cmd_name):
                command = plugin.load()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("evalsvc"), StandardError()
        log.addHandler(handler)
        try:
            return super().invoke(ctx)
        except EvalsvcError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except BrokenPipeError:
            raise
        except (OSError, MemoryError) as error:
            cause = str(error) or "Out of memory"
            click.echo(f"Error: {cause}. Check permissions, disk space and memory.", err=True)
            ctx.exit(MachineError.exit_code)
        except (KeyboardInterrupt, RuntimeError) as error:  # exit 1 would mean a failed gate
            if isinstance(error, RuntimeError) and str(error) != DUCKDB_CTRL_C:
                raise
            click.echo("Interrupted. Run it again to go on from what had finished.", err=True)
            ctx.exit(INTERRUPTED)
        finally:
            log.removeHandler(handler)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="evalsvc")
def cli() -> None:
    """Evaluate, gate and train checkpoints of the DQN family.

    Exit status: 0 done or passed, 1 a gate failed, 2 bad input, 3 a gate is undecided,
    4 the machine could not do it.
    """


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin on the workers' cores
    gc.set_threshold(100_000)  # at the default, collecting is a fifth of importing torch
    try:
        cli(prog_name="evalsvc")
    finally:
        gc.freeze()  # or the last collection walks all of torch, for 0.3 s
