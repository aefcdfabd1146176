"""Reading a store. This imports only DuckDB, so that `evalsvc sql` starts quickly."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalsvc.spec.errors import MachineError
from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.errors import StoreLocked
from evalsvc.store.query import Result, fetch

log = logging.getLogger("evalsvc")


class Reader:
    def __init__(self, db: Path) -> None:
        self.db = Path(db).expanduser()
        self.files = Path(f"{self.db.resolve() if self.db.is_symlink() else self.db}.files")

    def waiting(self) -> list[Path]:
        """The folders of finished results that are not in the file yet."""
        return list(self.files.glob("pending/*"))

    def take_in(self, patience: float = 0, *, quiet: bool = False) -> bool:
        """Take in whatever waits. False, with a warning, if the file stays locked."""
        if not self.waiting():
            return True
        from evalsvc.store import intake

        try:
            intake.take_in(self.db, self.files, patience)
        except StoreLocked as error:
            if not quiet and (count := len(self.waiting())):
                log.warning(
                    "%s Until then %s safe in %s, unseen by SQL; the next command takes %s in.",
                    error,
                    "1 finished result is" if count == 1 else f"{count} finished results are",
                    self.files / "pending",
                    "it" if count == 1 else "them",
                )
            return False
        return True

    @contextmanager
    def reading(self, *, quiet: bool = False, **limits: Any) -> Iterator[Connection]:
        """A locked-down connection, after taking in what waits and migrating an older store."""
        try:
            self.take_in(database.BRIEF_PATIENCE_SECONDS, quiet=quiet)
        except MachineError as error:
            log.warning("Finished results still wait in %s. %s", self.files / "pending", error)
        with database.reading(self.db, **limits) as connection:
            if database.schema_version(connection, self.db) == database.SCHEMA_VERSION:
                yield connection
                return
        from evalsvc.store import intake

        intake.migrate(self.db, self.files, database.WRITE_PATIENCE_SECONDS)
        with database.reading(self.db, **limits) as connection:
            yield connection

    def query(self, sql: str, parameters: Mapping[str, Any] | None = None) -> Result:
        """One SELECT, with `$name` parameters. It cannot write, read files or load extensions."""
        with self.reading() as connection:
            return fetch(connection, sql, parameters)
