"""`evalsvc export`."""

from pathlib import Path
from typing import Any

import click

from evalsvc.cli.options import (
    PATH,
    checkpoint_path,
    given,
    precision_option,
    protocol_options,
    reading_options,
)


@click.command()
@click.argument("checkpoint", metavar="CKPT", type=checkpoint_path)
@click.option("-o", "--output", "--out", type=PATH, metavar="FILE", help="[default: CKPT.onnx]")
@reading_options
@protocol_options
@precision_option
def export(checkpoint: Path, output: Path | None, **options: Any) -> None:
    """Write a checkpoint as ONNX, with its protocol.

    The model takes `observation` as the game gives it, in batches of any size, and outputs
    `q`, `value` and `advantage`, or `policy` and `value`.
    """
    from evalsvc.api.export import export

    output = output or checkpoint.parent / f"{checkpoint.stem}.onnx"
    export(checkpoint, output, **given(options))
    click.echo(output)
