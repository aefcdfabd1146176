"""The `evalsvc` command. A subcommand's module is loaded only when it is needed."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, NoReturn

import click

from evalsvc import __version__
from evalsvc.system.errors import BadInput, MachineError, explained

COMMANDS = (
    *("evaluate", "select", "gate", "compare", "sweep", "suite", "verify", "inspect", "export"),
    *("sql", "runs", "plot", "replay", "report", "watch", "serve"),
)
PLUGINS = "evalsvc.commands"
INTERRUPTED, CLOSED_PIPE = 128 + signal.SIGINT, 128 + signal.SIGPIPE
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

    def main(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Exit 1 means a failed gate, so nothing else may end with it, as Python and click do."""
        if "_EVALSVC_COMPLETE" in os.environ:  # the shell asks for completions
            super().main(*args, **kwargs)
        log, handler = logging.getLogger("evalsvc"), StandardError()
        log.addHandler(handler)
        try:
            status = self._status(*args, **kwargs)
            if sys.stdout:  # None where the caller has closed it
                sys.stdout.flush()
        except OSError as error:  # not even the message could be written
            status = CLOSED_PIPE if isinstance(error, BrokenPipeError) else MachineError.exit_code
            for stream in (1, 2):  # or the last flush fails too
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        finally:
            log.removeHandler(handler)
        sys.exit(status)

    def _status(
        self, args: Sequence[str] | None = None, prog_name: str = "evalsvc", **_: Any
    ) -> int:
        try:
            with self.make_context(prog_name, list(sys.argv[1:] if args is None else args)) as ctx:
                self.invoke(ctx)
        except click.exceptions.Exit as done:
            return done.exit_code
        except click.ClickException as error:
            error.show()
            return BadInput.exit_code
        except BrokenPipeError:
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | click.Abort) or str(error) == DUCKDB_CTRL_C:
                click.echo("Interrupted. Run it again to go on from what had finished.", err=True)
                return INTERRUPTED
            failure = explained(error)
            click.echo(f"Error: {failure}", err=True)
            return failure.exit_code
        return 0


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="evalsvc")
def cli() -> None:
    """Evaluate, gate and train reinforcement-learning checkpoints.

    Exit status: 0 done or passed, 1 a gate failed, 2 bad input, 3 a gate is undecided,
    4 the machine could not do it, 5 a fault in evalsvc itself.
    """


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin on the workers' cores
    gc.set_threshold(100_000)  # at the default, collecting is a fifth of importing torch
    try:
        cli(prog_name="evalsvc")
    finally:
        gc.freeze()  # or the last collection walks all of torch, for 0.3 s
