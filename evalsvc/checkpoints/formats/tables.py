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
from evalsvc.spec.network import Observation
from evalsvc.system.errors import BadInput

NPY_START = b"\x93NUMPY"
_STATE_AND_ACTION = re.compile(r"\d{1,9}|\(\d{1,9}(, \d{1,9}){1,7}\)")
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
    if table.ndim < 2 or not table.size:
        raise BadInput(_no_table(table))
    rows = _narrowed(table.reshape(-1, table.shape[-1]))
    return Contents(
        format="q-table",
        body={"table.weight": rows.reshape(table.shape)},
        describes_itself=True,
        stated=Reading(lookup=table.ndim == 2),
        lists_only_visited=by_state,
        actions=table.shape[-1],
    )


def table_as_layers(table: Array, seen: Observation, *, partial: bool) -> dict[str, Array]:
    """A `partial` table may leave out states, whose Q is then 0."""
    if table.ndim == 2:
        if partial and seen.first:  # Its rows go by the states' own numbers.
            table = np.pad(table, ((max(-seen.first, 0), 0), (0, 0)))[max(seen.first, 0) :]
        missing = max((seen.one_hot or 0) - len(table), 0) * partial
        return {"table.weight": np.pad(table, ((0, missing), (0, 0)))}
    sizes = np.array([count for part in seen.parts for count in part.choices])
    from_zero = all(part.choices and not any(part.firsts) for part in seen.parts)
    fits = np.less_equal if partial else np.equal
    if not (from_zero and len(sizes) == table.ndim - 1 and fits(table.shape[:-1], sizes).all()):
        raise BadInput(_no_table(table))
    # A unit for each state, which gives 1 where all the one-hot codes are that state's.
    rows = table.reshape(-1, table.shape[-1])
    check_parameters(len(rows) * int(sizes.sum()))
    codes = np.indices(table.shape[:-1]).reshape(len(sizes), -1).T + sizes.cumsum() - sizes
    matches = np.zeros((len(rows), sizes.sum()), np.float32)
    np.put_along_axis(matches, codes, 1, axis=1)
    needed = np.full(len(rows), 1.0 - len(sizes))
    return {"match.weight": matches, "match.bias": needed, "table.weight": rows.T}


def _no_table(array: Array) -> str:
    return (
        f"it is an array of shape {list(array.shape)}. A Q-table has an axis for each discrete "
        "part of the state, then one for the actions. If its states are bins, give their indices "
        "from --env-factory."
    )


def _is_by_state(saved: Any) -> bool:
    return isinstance(saved, dict) and bool(saved) and all(map(_STATE_AND_ACTION.fullmatch, saved))


def _from_dict(saved: dict[str, Any]) -> Array:
    """From {state: row}, {state: {action: Q}} or {(state, action): Q}. What is absent is 0."""
    entries: dict[tuple[int, ...], float] = {}
    for key, value in saved.items():
        place = tuple(map(int, re.findall(r"\d+", key)))
        if isinstance(value, dict | list) or np.ndim(value):
            row = value.items() if isinstance(value, dict) else enumerate(value)
            entries |= {(*place, int(action)): float(q) for action, q in row}
        else:
            entries[place] = float(value)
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
