"""Plain aligned columns, which CI logs neither wrap nor cut."""

from collections.abc import Sequence
from itertools import zip_longest

import click


def echo_columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    for row in rows:
        click.echo(f"  {'  '.join(map(str.ljust, row, widths))}".rstrip())
