"""Reads a file of golden states, as rows with their keys in lower case."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from evalsvc.checkpoints.formats import containers
from evalsvc.checkpoints.formats.detect import parsing
from evalsvc.checkpoints.formats.tables import read_npz
from evalsvc.live.observations import rows_of
from evalsvc.store import database
from evalsvc.store.states import FROM_FILE, parquet_name
from evalsvc.system.errors import BadInput

MAX_BYTES = 256 << 20
OBSERVATION = ("observation", "observations", "obs", "state", "states")
EXPECTED = tuple(
    word + ending
    for word in ("expected", "expect", "allowed")
    for ending in ("", "_action", "_actions")
)
FORBIDDEN = tuple(
    word + ending
    for word in ("forbidden", "forbid", "never")
    for ending in ("", "_action", "_actions")
)
ACTION = ("action", "actions")
"""Expected, unless the file says otherwise."""
RULES = (*EXPECTED, *FORBIDDEN, *ACTION)
_INDEXES = ("", "index", "unnamed:_0", "__index_level_0__")
"""The column that pandas adds."""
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
    """The file holds lists of rows, rows by name, or a column for each key."""
    with parsing():
        return [_plain_keys(row) for row in _rows(_document(data, path))]


def plain_key(key: object) -> str:
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def _document(data: bytes, path: Path) -> Any:
    if data.startswith(containers.ZIP_START):
        archive = containers.open_archive(data)
        if "[Content_Types].xml" in archive.namelist():
            raise BadInput("it is a workbook. Save its sheet as CSV.")
        is_npz = all(name.endswith(".npy") for name in archive.namelist())
        return read_npz(archive) if is_npz else containers.read_torch(data)
    if data.startswith(b"\x80"):
        return containers.read_pickle(data)
    if data.startswith(b"PAR1"):
        with database.scratch() as connection:
            found = connection.execute(f"FROM {FROM_FILE}", {"file": parquet_name(path)})
            names = [column[0] for column in found.description]
            return [dict(zip(names, row, strict=True)) for row in found.fetchall()]
    text = data.decode(json.detect_encoding(data), errors="replace")
    match path.suffix.lower():
        case ".json":
            return json.loads(text, object_pairs_hook=_without_repeats)
        case ".jsonl" | ".ndjson":
            lines = filter(str.strip, re.split("[\r\n]", text))
            return [json.loads(line, object_pairs_hook=_without_repeats) for line in lines]
        case ".toml":
            return tomllib.loads(text)
        case ".yaml" | ".yml":
            return _yaml(text)
        case ".csv" | ".tsv" | ".txt":
            return _csv_rows(text)
    raise BadInput("its format is unknown. Use .json, .jsonl, .csv, .toml, .yaml, .npz or .pt.")


def _rows(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, Mapping):
        raise BadInput("it holds no states. Give a list of rows, each with an observation.")
    columns = _plain_keys(document)
    if tables := {key: value for key, value in columns.items() if _is_list_of_rows(value)}:
        return [_under(key, row) for key, table in tables.items() for row in table]
    rules = [value for key, value in columns.items() if key in RULES]
    if not rules:
        return [{"name": name, **_plain_keys(row)} for name, row in document.items()]
    if isinstance(rules[0], Mapping):  # by row label, as pandas writes JSON
        return [{key: column[label] for key, column in columns.items()} for label in rules[0]]
    long = {key: rows_of(value) for key, value in columns.items() if _is_column(value)}
    if len(set(map(len, long.values()))) > 1:
        lengths = ", ".join(f"{key} has {len(column)}" for key, column in long.items())
        raise BadInput(f"its columns differ in length: {lengths:.200}. Give each as many rows.")
    return [columns | row for row in rows_of(long)] if long else [columns]


def _under(title: str, row: Any) -> Row:
    """In a list that is called `forbidden`, a row's action is forbidden."""
    rule = next((word for word in ("expected", "forbidden") if word in title), title)
    pairs = _plain_keys(row).items()
    return _without_repeats((rule if k in ACTION and rule in RULES else k, v) for k, v in pairs)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or bool(np.ndim(value))


def _is_list_of_rows(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(plain_key(key) in RULES for key in first)


def _plain_keys(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise BadInput("a row has no keys. Give each an observation, and expected or forbidden.")
    pairs = ((plain_key(key), value) for key, value in row.items())
    return _without_repeats(pair for pair in pairs if pair[0] not in _INDEXES)


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        if key and key in row:
            raise BadInput(f"it has {key!r:.60} twice, which would lose one. Keep one, as a list.")
        row[key] = value
    return row


def _yaml(text: str) -> Any:
    class Loader(yaml.SafeLoader):
        """Reads 1e-6 as a number, and refuses a key that comes twice."""

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            _without_repeats((str(key.value), None) for key, _ in node.value)
            super().flatten_mapping(node)

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
    )
    return yaml.load(text, Loader)


def _csv_rows(text: str) -> list[Row]:
    """The header is the first line that names a rule."""
    lines = io.StringIO(text, newline=None).readlines()
    for start, line in enumerate(lines):
        delimiter = max(",;\t|", key=line.count)
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if len(header) > 1 and any(plain_key(key) in RULES for key in header):
            rows = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
            filled = (row for row in rows if "".join(row).strip() and row != header)
            return [_csv_row(header, row) for row in filled if not row[0].startswith("# ")]
    raise BadInput("no line names an expected or a forbidden column. Add one to the header.")


def _csv_row(header: list[str], cells: list[str]) -> Row:
    if "".join(cells[len(header) :]).strip():
        raise BadInput(f"the row {cells!s:.80} has more cells than the header. Quote each list.")
    cells = [*cells, *[""] * len(header)]
    return _without_repeats(
        (key, cell.strip() if plain_key(key) in RULES and "[" not in cell else _cell(cell))
        for key, cell in zip(header, cells, strict=False)
    )


def _cell(cell: str) -> Any:
    """A number, a list or dict as JSON, Python or NumPy prints it, or else the text."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", text):
        return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
    text = re.sub(r"(?<=[\d.\]e])\s+(?=[-\d\[TF])", ",", text)
    text = re.sub(r"(?<=\d)\.(?!\d)", ".0", text).translate(str.maketrans("'()", '"[]'))
    try:
        return json.loads(text.replace("True", "true").replace("False", "false"))
    except ValueError:
        return cell.strip()
