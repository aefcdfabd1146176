"""Reading a store. This imports only DuckDB, so that `evalsvc sql` starts quickly."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.errors import StoreLocked
from evalsvc.store.query import Result, fetch
from evalsvc.store.sharing import open_to_read, temporary_copy
from evalsvc.system.errors import MachineError
from evalsvc.system.files import STORE_FOLDER_SUFFIX

log = logging.getLogger("evalsvc")


class Reader:
    def __init__(self, db: Path) -> None:
        self.db = Path(db).expanduser()
        real = self.db.resolve() if self.db.is_symlink() else self.db
        self.files = Path(f"{real}{STORE_FOLDER_SUFFIX}")
        self._warned_of = 0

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
            if not quiet and (count := len(self.waiting())) not in (0, self._warned_of):
                self._warned_of = count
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
            self.take_in(patience=0.1, quiet=quiet)
        except MachineError as error:
            log.warning("Finished results still wait in %s. %s", self.files / "pending", error)
        with open_to_read(self.db, self.files, **limits) as connection:
            if database.schema_version(connection, self.db) == database.SCHEMA_VERSION:
                yield connection
                return
        from evalsvc.store import intake

        with ExitStack() as stack:
            db, files = self.db, self.files
            try:
                intake.migrate(db, files)
            except MachineError as error:  # It is read-only or held open, so a copy is read.
                db = temporary_copy(db, stack, error)
                files = db.parent
                intake.migrate(db, files)
            yield stack.enter_context(open_to_read(db, files, **limits))

    def query(self, sql: str, parameters: Mapping[str, Any] | None = None) -> Result:
        """One SELECT, with `$name` parameters. It cannot write, read files or load extensions."""
        with self.reading() as connection:
            return fetch(connection, sql, parameters)
