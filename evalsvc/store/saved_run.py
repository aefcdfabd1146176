"""A recorded run and its states, from the store or from its evidence files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np

from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import Arrays
from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.evidence import checked_states_file
from evalsvc.store.schema.sql import with_every_column
from evalsvc.store.states import FROM_FILE, check_rows, fetch_states, parquet_name
from evalsvc.store.store import Store
from evalsvc.system.errors import NotFound

STEPS_AT_ONCE = 100_000


@dataclass(frozen=True)
class SavedRun:
    run: Run
    store: Store
    evidence_file: Path | None = None
    """Set where the run came from this file, and so may not be in the store."""

    def states(self) -> Iterator[tuple[int, Arrays]]:
        """The number and the columns of each episode that has rows, a few in memory at a time."""
        ends = accumulate(episode.steps for episode in self.run.episodes)
        for _, batch in groupby(enumerate(ends), key=lambda end: end[1] // STEPS_AT_ONCE):
            numbers = [number for number, _ in batch]
            which = f"WHERE episode BETWEEN {numbers[0]} AND {numbers[-1]}"
            with self._rows() as (connection, source, names):
                rows = fetch_states(connection, f"{source} {which}", names)
            found, starts = np.unique(rows["episode"], return_index=True)
            for number, start, end in zip(found, starts, [*starts[1:], None], strict=False):
                yield int(number), {name: column[start:end] for name, column in rows.items()}

    @cached_property
    def states_file(self) -> Path | None:
        """The Parquet file beside the evidence, once its hash and its rows are checked."""
        if self.evidence_file is None:
            return None
        file = checked_states_file(self.evidence_file, self.run)
        if file is None:
            raise NotFound(
                f"{self.evidence_file} records no states. Evaluate its checkpoint again."
            )
        with database.scratch() as connection:
            check_rows(connection, file, self.run)
        return file

    @contextmanager
    def _rows(self) -> Iterator[tuple[Connection, str, dict[str, str]]]:
        if self.states_file:
            with database.scratch() as connection:
                name = {"file": parquet_name(self.states_file)}
                yield connection, with_every_column(FROM_FILE), name
        else:
            with self.store.states_of(self.run.run_id) as rows:
                yield rows
