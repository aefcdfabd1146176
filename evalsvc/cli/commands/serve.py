"""`evalsvc serve`."""

import os
from functools import partial
from importlib.util import find_spec
from typing import Any

import click

from evalsvc.cli.options import db_option, given
from evalsvc.system.errors import MachineError


@click.command()
@click.option("--host", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--port", type=int, help="0 takes a free one.  [default: 8000]")
@db_option
@click.option("--device", metavar="auto|cuda|cpu", help="Of every job.  [default: auto]")
@click.option("--workers", type=int, help="Rollout processes a job.  [default: all usable cores]")
@click.option("--cluster", metavar="ADDRESS", help="Play on this Dask scheduler's workers.")
@click.option("--jobs", type=int, help="How many run at once.  [default: 1]")
@click.option("--max-upload-mb", type=int, help="Of one request.  [default: 1024]")
@click.option("--stall-seconds", type=float, help="Before a stalled request ends.  [default: 30]")
@click.option("--max-queue", type=int, help="Unfinished jobs.  [default: 100]")
@click.option("--max-episodes", type=int, help="Of one job.  [default: 10000]")
@click.option("--sql-seconds", type=float, help="For one query.  [default: 10]")
def serve(**options: Any) -> None:
    """Serve the store, uploads and a web page over HTTP.

    Every request needs a token: EVALSVC_TOKEN if that is set, else one that is made and printed.
    """
    if not all(map(find_spec, ("fastapi", "python_multipart", "uvicorn"))):
        raise MachineError(
            'The server is an extra. Install it from the project\'s folder: pip install ".[serve]"'
        )
    from evalsvc.service import server
    from evalsvc.service.settings import ServerSettings
    from evalsvc.service.task_process import TOKEN_VARIABLE

    settings = ServerSettings.checked(given(options), "Options")
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
    server.serve(settings, token, partial(click.echo, err=True))
