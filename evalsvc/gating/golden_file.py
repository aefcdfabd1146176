"""Reads a file of golden states, as rows with their keys in lower case."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from evalsvc.checkpoints.formats import containers
from evalsvc.checkpoints.formats.detect import parsing
from evalsvc.checkpoints.formats.tables import read_npz
from evalsvc.store import database
from evalsvc.store.states import FROM_FILE, parquet_name
from evalsvc.system.errors import BadInput

MAX_BYTES = 256 << 20
OBSERVATION_KEYS = ("observation", "observations", "obs", "state", "states")
Row = dict[str, Any]


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise BadInput("there is no such file. Check --golden.")
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"it is over {MAX_BYTES >> 20} MiB. Keep fewer states.")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{error.strerror}. Check its permissions.") from None


def read_rows(data: bytes, path: Path) -> list[Row]:
    """The file holds a list of rows, rows by name, or a column for each key."""
    with parsing():
        return [_plain_keys(row) for row in _rows(_document(data, path))]


def _document(data: bytes, path: Path) -> Any:
    if data.startswith(containers.ZIP_START):
        archive = containers.open_archive(data)
        is_npz = all(name.endswith(".npy") for name in archive.namelist())
        return read_npz(archive) if is_npz else containers.read_torch(data)
    if data.startswith(b"\x80"):
        return containers.read_pickle(data)
    if data.startswith(b"PAR1"):
        with database.scratch() as connection:
            found = connection.execute(f"FROM {FROM_FILE}", {"file": parquet_name(path)})
            names = [column[0] for column in found.description]
            return [dict(zip(names, row, strict=True)) for row in found.fetchall()]
    match path.suffix.lower():
        case ".json":
            return json.loads(data.decode("utf-8-sig"))
        case ".jsonl" | ".ndjson":
            return [json.loads(one) for one in data.decode("utf-8-sig").split("\n") if one.strip()]
        case ".toml":
            return tomllib.loads(data.decode("utf-8-sig"))
        case ".yaml" | ".yml":
            return yaml.safe_load(data)
        case ".csv" | ".tsv":
            return _csv_rows(data.decode("utf-8-sig"))
    raise BadInput("its format is unknown. Use .json, .jsonl, .csv, .toml, .yaml, .npz or .pt.")


def _rows(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, Mapping):
        raise BadInput("it holds no states. Give a list of rows, each with an observation.")
    columns = _plain_keys(document)
    key = next((key for key in OBSERVATION_KEYS if key in columns), None)
    tables = [value for value in columns.values() if _is_list_of_rows(value)]
    if len(tables) == 1:
        return list(tables[0])
    if key is None:
        return [{"name": name, **row} for name, row in document.items()]
    count = len(columns[key])
    lengths = {len(value) for value in columns.values() if _is_column(value)}
    if lengths != {count}:
        raise BadInput(f"its columns differ in length. Give each {count} rows, as {key} has.")
    return [
        {name: value[row] if _is_column(value) else value for name, value in columns.items()}
        for row in range(count)
    ]


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _is_list_of_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and bool(_plain_keys(first).keys() & set(OBSERVATION_KEYS))


def _plain_keys(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise BadInput("a row has no keys. Give each an observation, and expected or forbidden.")
    return {re.sub(r"[- ]", "_", str(key).strip().lower()): value for key, value in row.items()}


def _csv_rows(text: str) -> list[Row]:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, restval="")
    # A column with no name is the index that pandas writes.
    return [{key: _cell(cell) for key, cell in row.items() if key != ""} for row in rows]


def _cell(text: str) -> Any:
    """A number, a list as JSON or NumPy prints it, or else the text."""
    with_commas = re.sub(r"(?<=[\d.\]])\s+(?=[-\d\[])", ",", text.strip())
    try:
        return json.loads(re.sub(r"(?<=\d)\.(?!\d)", ".0", with_commas).replace("'", '"'))
    except ValueError:
        return text.strip()
