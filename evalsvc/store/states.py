"""Per-state rows: from episodes to a Parquet file, and from SQL back to arrays."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import RETURN_SUMMARY, AnalysedEpisode
from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import Arrays, concatenate
from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.schema.states import FILE_COLUMNS, STATE_COLUMNS
from evalsvc.system.errors import BadInput

BATCH_BYTES = 10 << 20
_ROW_GROUP_BYTES = 4 << 20
_PARQUET = (
    "(FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, DICTIONARY_SIZE_LIMIT 0,"
    " ROW_GROUP_SIZE {rows})"
)

_OPTIONAL = (
    *("q", "advantage", "policy", "raw_advantage", "distribution", "mask", *RETURN_SUMMARY),
    *("intrinsic_q", "intrinsic_reward"),
)

FROM_FILE = "read_parquet($file, hive_partitioning = false)"
"""A folder named `seed=3` must not become a column."""


def parquet_name(file: Path) -> str:
    """DuckDB reads a file name as a pattern, and folder names may hold `[` or `*`."""
    return glob.escape(str(file.resolve()))


def write_states(run_id: str, episodes: Iterable[AnalysedEpisode], file: Path) -> None:
    """Stream the episodes, if there are any, into `file`, by way of parts beside it."""
    parts: list[Path] = []
    connection = None
    try:
        for batch in _batches(episodes):
            connection = connection or database.scratch()
            parts.append(file.with_suffix(f".{len(parts)}"))
            options = _PARQUET.format(rows=_row_group_rows(batch))
            _write_part(connection, run_id, batch, parts[-1], options)
        if len(parts) == 1:
            parts[0].rename(file)
        elif connection:
            connection.execute(
                f"COPY (FROM {FROM_FILE}) TO $whole {options}",
                {"file": [parquet_name(part) for part in parts], "whole": str(file.resolve())},
            )
            for part in parts:
                part.unlink()
    finally:
        if connection:
            connection.close()


def insert_states(connection: Connection, record_number: int, file: Path) -> None:
    name = {"file": parquet_name(file)}
    largest = "SELECT max(row_group_bytes) FROM parquet_metadata($file)"
    [(row_group_bytes,)] = connection.execute(largest, name).fetchall()
    # With no limit, DuckDB would keep every block that it writes in memory.
    connection.execute(f"SET memory_limit = '{(48 << 20) + 10 * row_group_bytes}B'")
    connection.execute(
        "INSERT INTO state_rows BY NAME "
        f"SELECT $number AS record_number, * EXCLUDE (run_id) FROM {FROM_FILE}",
        name | {"number": record_number},
    )
    connection.execute("RESET memory_limit")


def check_rows(connection: Connection, file: Path, run: Run) -> None:
    """Refuse a file that the store could not take in, or that holds other states than the run's."""
    expected = {column.name: column.type for column in FILE_COLUMNS}
    source, name = f"FROM {FROM_FILE}", {"file": parquet_name(file)}
    with suppress(duckdb.Error):
        types = {row[:2] for row in connection.execute(f"DESCRIBE {source}", name).fetchall()}
        counts = connection.execute(f"SELECT run_id, episode, count(*) {source} GROUP BY ALL", name)
        steps = {(run.run_id, episode.episode, episode.steps) for episode in run.episodes}
        if types <= expected.items() and set(counts.fetchall()) == steps:
            return
    raise BadInput(f"{file} does not hold the states of run {run.run_id}. Leave that run out.")


def fetch_states(connection: Connection, source: str, parameters: Mapping[str, Any]) -> Arrays:
    """Rows of `source` in playing order. Lists become axes, nulls NaN; absent columns go."""
    names = ", ".join(f'"{column.name}"' for column in STATE_COLUMNS)
    query = f"SELECT {names} FROM {source} ORDER BY episode, step"
    arrays: Arrays = {}
    for name, values in connection.execute(query, parameters).fetchnumpy().items():
        optional = name in _OPTIONAL
        if not (optional and np.ma.getmaskarray(values).all()):
            arrays[name] = _dense(values)
    return arrays


def _dense(values: Any) -> NDArray[Any]:
    if values.dtype == object:
        return np.stack([_dense(row) for row in values]) if len(values) else np.empty((0, 0))
    return np.asarray(values.filled(np.nan) if np.ma.is_masked(values) else values)


def _arrays(analysed: AnalysedEpisode) -> Arrays:
    episode = analysed.episode
    arrays: dict[str, NDArray[Any] | None] = {
        "episode": np.full(episode.steps, analysed.index, np.int32),
        "step": np.arange(episode.steps, dtype=np.int32),
        "action": episode.actions,
        "reward": episode.rewards,
        "value": episode.value,
        "advantage": None if episode.q is None else episode.q - episode.value[:, None],
        "policy": episode.policy,
        "q": episode.q,
        "mask": episode.mask,
        "mc_return": analysed.mc_return,
        "raw_advantage": episode.raw_advantage,
        "intrinsic_q": episode.intrinsic_q,
        "intrinsic_reward": episode.intrinsic_reward,
        "action_gap": analysed.action_gap,
        "td_error": analysed.td_error,
        "life_lost": episode.life_lost,
        "stalled": analysed.stalled,
        "in_gap": analysed.in_gap,
        "distribution": episode.distribution,
    }
    if analysed.return_summary is not None:
        arrays |= dict(zip(RETURN_SUMMARY, analysed.return_summary.T, strict=True))
    return {name: array for name, array in arrays.items() if array is not None}


def _batches(episodes: Iterable[AnalysedEpisode]) -> Iterator[Arrays]:
    held: list[Arrays] = []
    size = 0
    for analysed in episodes:
        held.append(_arrays(analysed))
        size += sum(array.nbytes for array in held[-1].values())
        if size >= BATCH_BYTES:
            yield concatenate(held)
            held, size = [], 0
    if held:
        yield concatenate(held)


def _row_group_rows(batch: Arrays) -> int:
    return max(2048, _ROW_GROUP_BYTES // sum(array[:1].nbytes for array in batch.values()))


def _write_part(
    connection: Connection, run_id: str, batch: Arrays, file: Path, options: str
) -> None:
    flat: Arrays = {}
    selected = ", ".join(
        f'{_expression(batch.get(column.name), flat)}::{column.type} AS "{column.name}"'
        for column in STATE_COLUMNS
    )
    connection.register("batch", flat)
    connection.execute(
        f"COPY (SELECT $run_id AS run_id, {selected} FROM batch) TO $file {options}",
        {"run_id": run_id, "file": str(file.resolve())},
    )
    connection.unregister("batch")


def _expression(array: NDArray[Any] | None, flat: Arrays) -> str:
    """SQL that builds `array`'s rows from one-dimensional arrays, which are added to `flat`.

    DuckDB scans those in place, with no Arrow library, and reads NaN as null.
    """
    if array is None:
        return "NULL"
    if array.ndim > 1:
        return f"[{', '.join(_expression(part, flat) for part in array.swapaxes(0, 1))}]"
    name = f"c{len(flat)}"
    flat[name] = array
    return name
