"""Query results as a table, JSON or CSV, written a batch at a time."""

import csv
import json
import math
import re
from collections.abc import Sequence
from datetime import date, time
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO

from evalsvc.store.query import Stream

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[0-9.]+")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def jsonable(value: Any) -> Any:
    """A SQL value as JSON allows it: NaN and infinities are null, bytes hex, times ISO 8601."""
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, date | time):
        return value.isoformat()
    return value.hex() if isinstance(value, bytes) else str(value)


def exact_text(value: Any) -> str | None:
    """A SQL value with every digit, for a reader whose numbers would lose some. Null is None."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join('NULL' if one is None else str(exact_text(one)) for one in value)}]"
    if isinstance(value, dict):
        pairs = (f"{key}: {str(exact_text([item]))[1:-1]}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else str(jsonable(value) if isinstance(value, bytes) else value)


def write_json(stream: Stream, out: TextIO) -> None:
    """One array of objects, on one line."""
    names = _distinct(stream.columns)
    separator = ""
    batches = iter(stream.batches)
    first = next(batches, [])  # A query that fails at once prints nothing.
    out.write("[")
    for batch in chain([first], batches):
        objects = [dict(zip(names, map(jsonable, row), strict=True)) for row in batch]
        out.write(separator + json.dumps(objects)[1:-1])
        separator = ", "
    out.write("]\n")


def write_csv(stream: Stream, out: TextIO) -> None:
    writer = csv.writer(out)
    writer.writerow(map(_csv_cell, stream.columns))
    for batch in stream.batches:
        writer.writerows(map(_csv_cell, row) for row in batch)


def write_table(stream: Stream, out: TextIO) -> None:
    """Columns take their width from the first batch. No value is cut."""
    batches = iter(stream.batches)
    first = next(batches, [])
    header = [_table_cell(name) for name in stream.columns]
    widths = [
        min(80, max([len(name), *(len(_table_cell(row[index])) for row in first)]))
        for index, name in enumerate(header)
    ]
    aligns = [
        str.rjust if any(type(row[index]) in (int, float, Decimal) for row in first) else str.ljust
        for index in range(len(header))
    ]

    def line(cells: Sequence[str]) -> str:
        padded = zip(aligns, cells, widths, strict=True)
        return "  ".join(align(cell, width) for align, cell, width in padded).rstrip() + "\n"

    out.write(line(header) + line(["-" * width for width in widths]))
    for batch in chain([first], batches):
        out.writelines(line([_table_cell(value) for value in row]) for row in batch)


def _distinct(columns: list[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only the last."""
    names: dict[str, None] = {}
    for column in columns:
        name, copy = column, 0
        while name in names or (copy and name in columns):
            copy += 1
            name = f"{column}_{copy}"
        names[name] = None
    return list(names)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(jsonable(value))
    if value is None or isinstance(value, int | float | Decimal):
        return value
    text = jsonable(value)
    # The apostrophe makes a spreadsheet keep it as text.
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _table_cell(value: Any) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_table_cell, value))}]"
    if isinstance(value, dict):
        pairs = (f"{_table_cell(key)}: {_table_cell(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)  # No terminal commands.
