"""The store's failures that callers tell apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from evalsvc.system.errors import BadInput, MachineError
from evalsvc.system.errors import NotFound as NotFound


class EditedEvidence(BadInput):
    """An evidence file no longer matches the hash that was written with it."""


class StoreLocked(MachineError):
    """Another program kept the file for longer than we wait."""


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Explain a full disk or a read-only folder."""
    try:
        yield
    except (
        OSError,
        duckdb.IOException,
        duckdb.FatalException,
        duckdb.TransactionException,
        duckdb.OutOfMemoryException,
    ) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise MachineError(
            f"Cannot write to {place}: {cause}. Free some space there or check its permissions, "
            "then run the command again."
        ) from error
