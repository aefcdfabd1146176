"""Reads Q-tables: a row of Q for each discrete state, as an array or as a dict."""

import io
import math
import re
import zipfile
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats.containers import read_member, read_pickle
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import as_float32, check_parameters
from evalsvc.checkpoints.structure.names import listed, words
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

NPY_START = b"\x93NUMPY"
_STATE_AND_ACTION = re.compile(r"(\d{1,9})|\((\d{1,9}), (\d{1,4})\)")
_MAX_ENTRIES = 1_000_000


def read_npy(data: bytes) -> Any:
    """An array; or the dict that `np.save` pickled, read as data."""
    stream = io.BytesIO(data)
    old = np.lib.format.read_magic(stream) == (1, 0)
    header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = header(stream)
    if dtype.hasobject:
        return read_pickle(stream.read())
    values = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
    return values.reshape(shape, order="F" if by_columns else "C")


def read_npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    return {name[:-4]: read_npy(read_member(archive, name)) for name in archive.namelist()}


def read_table(saved: Any) -> Contents | None:
    """None if `saved` is no table and holds none."""
    if isinstance(saved, dict) and not _is_by_state(saved):
        tables = {k: x for k, x in saved.items() if _is_by_state(x) or getattr(x, "ndim", 0) > 1}
        named = [key for key in tables if words(key) & {"q", "qtable", "table"}]
        if len(named) > 1:
            raise BadInput(f"it holds several Q-tables ({listed(named)}). Save one alone.")
        if not named and [*tables] != ["arr_0"]:  # the name that np.savez gives
            return None
        saved = tables[(named or ["arr_0"])[0]]
    by_state = _is_by_state(saved)
    table = _from_dict(saved) if by_state else saved
    if isinstance(table, list) and table and all(isinstance(row, list) for row in table):
        table = _from_dict({str(state): row for state, row in enumerate(table)})
    if not isinstance(table, np.ndarray):
        return None
    if table.ndim != 2 or not table.size:
        raise BadInput(
            f"it is an array of shape {list(table.shape)}, and a Q-table is [states, actions]. "
            "If its states are bins, flatten them, and give the bin's index from --env-factory."
        )
    return Contents(
        format="q-table",
        body={"table.weight": _narrowed(table)},
        describes_itself=True,
        stated=Reading(lookup=True),
        lists_only_visited=by_state,
        actions=table.shape[1],
    )


def with_all_states(tree: dict[str, Array], states: int) -> dict[str, Array]:
    return {name: np.pad(x, ((0, max(states - len(x), 0)), (0, 0))) for name, x in tree.items()}


def _is_by_state(saved: Any) -> bool:
    return isinstance(saved, dict) and bool(saved) and all(map(_STATE_AND_ACTION.fullmatch, saved))


def _from_dict(saved: dict[str, Any]) -> Array:
    """From {state: row}, {state: {action: Q}} or {(state, action): Q}. What is absent is 0."""
    entries: dict[tuple[int, int], float] = {}
    for key, value in saved.items():
        state, *action = map(int, re.findall(r"\d+", key))
        values = [value] if action else value
        row = values.items() if isinstance(values, dict) else enumerate(values)
        entries |= {(state, int((action or [index])[0])): float(q) for index, q in row}
        if len(entries) > _MAX_ENTRIES:
            raise BadInput(f"its table has over {_MAX_ENTRIES:,} entries. Save it as an array.")
    places = np.array([*entries])
    check_parameters(math.prod((places.max(axis=0) + 1).tolist()))
    table = np.zeros(places.max(axis=0) + 1)
    table[tuple(places.T)] = [*entries.values()]
    return table


def _narrowed(table: Array) -> Array:
    """In float32, where a lead too small for it is kept as the smallest one that it can hold."""
    narrow = as_float32("the table", table.astype(np.float64))
    best = table.argmax(axis=1)
    lost = np.flatnonzero(narrow.argmax(axis=1) != best)
    leaders = narrow[lost, best[lost]]
    step = np.maximum(np.spacing(np.abs(leaders)), np.finfo(np.float32).tiny)
    narrow[lost, best[lost]] = leaders + step
    return narrow
