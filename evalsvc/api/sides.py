"""What `gate`, `compare` and `verify` are given: a checkpoint, a stored run or an evidence file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np

from evalsvc.checkpoints.load import describes_itself
from evalsvc.spec.errors import BadInput, NotFound
from evalsvc.spec.options import TRAINING_FACTS, EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.run import Run
from evalsvc.spec.verdict import Verdict
from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.evidence import Record, checked_states_file, read_evidence
from evalsvc.store.states import FROM_FILE, Arrays, check_rows, fetch_states, parquet_name
from evalsvc.store.store import Store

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
                yield connection, FROM_FILE, {"file": parquet_name(self.states_file)}
        else:
            with self.store.states_of(self.run.run_id) as rows:
                yield rows


def names_a_run(name: str | Path) -> bool:
    is_id = re.fullmatch(r"latest|[0-9a-f]+", str(name).strip(), re.IGNORECASE)
    return bool(is_id) and not Path(name).exists()


def is_evidence(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".json"


def open_side(name: str | Path, store: Store) -> SavedRun | Path:
    """The run that `name` stands for, or else the path of a checkpoint."""
    if names_a_run(name):
        return SavedRun(store.run(str(name)), store)
    if is_evidence(name):
        return SavedRun(as_run(read_evidence(Path(name)), name), store, Path(name))
    return Path(name)


def as_run(record: Record, name: str | Path) -> Run:
    if isinstance(record, Run):
        return record
    wanted = f"{record.run_id}.json" if isinstance(record, Verdict) else "one from `evaluate`"
    raise BadInput(
        f"{name} is the evidence of a {record.kind}, not of an evaluation. Use {wanted}."
    )


def reading_for(path: Path, options: EvaluateOptions, env: str | None) -> EvaluateOptions:
    """Options that were given for other files, as far as they apply to this one."""
    if describes_itself(path):
        return options.model_copy(
            update=dict.fromkeys(("assume", "spec", "model", *TRAINING_FACTS))
        )
    return options.model_copy(update={"env": options.env or env})


def refuse_unlike(
    names: tuple[str, str], first: Protocol, second: Protocol, *, ignore: tuple[str, ...] = ()
) -> None:
    differences = {
        key: both for key, both in first.differences(second).items() if key not in ignore
    }
    if "env_id" in differences:  # all else follows from it
        differences = {"env_id": (first.env_id, second.env_id)}
    if differences:
        settings = "; ".join(
            f"{key} is {ours} in the first and {theirs} in the second"
            for key, (ours, theirs) in differences.items()
        )
        raise BadInput(
            f"Cannot compare {names[0]} with {names[1]}: {settings}, so the scores measure "
            "different tasks. Play both under one protocol, with --protocol or that setting's flag."
        )
