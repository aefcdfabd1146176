"""Taking turns. Our own writers are never long, and are waited for. Anyone else may keep the
file for hours, and is worked around."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from evalsvc.store import database
from evalsvc.store.database import Connection
from evalsvc.store.errors import StoreLocked, writing_to

QUEUE_SECONDS = 60.0
MAX_COPIED_BYTES = 1 << 30


def write_in_turn(db: Path, files: Path, patience: float, write: Callable[[], None]) -> None:
    """Try for `patience` seconds to get past others. With none, do not queue either."""
    deadline, pause = time.monotonic() + patience, 0.02
    while True:
        try:
            with writing_to(db), _turn(db, files, QUEUE_SECONDS if patience else 0):
                return write()
        except StoreLocked:
            if time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, 0.4)


@contextmanager
def _turn(db: Path, files: Path, wait: float) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(files / "write.lock")
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise StoreLocked(f"Another evalsvc is still writing to {db}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def open_to_read(db: Path, files: Path, **limits: Any) -> Iterator[Connection]:
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(database.reading(db, **limits))
        except StoreLocked:
            with ExitStack() as turn:
                with suppress(OSError):  # A reader may have no right to write here.
                    turn.enter_context(_turn(db, files, QUEUE_SECONDS))
                connection = _past_others(db, stack, limits)
        yield connection


def _past_others(db: Path, stack: ExitStack, limits: dict[str, Any]) -> Connection:
    """The file, or a copy of it if a shell that may write has it open."""
    try:
        return stack.enter_context(database.reading(db, **limits))
    except StoreLocked as error:
        return stack.enter_context(database.reading(temporary_copy(db, stack, error), **limits))


def temporary_copy(db: Path, stack: ExitStack, obstacle: Exception) -> Path:
    """Lasts as long as `stack`. Raises `obstacle` where no safe copy can be made."""
    # To close a file is to drop the lock that any connection of this process has on it.
    if database.THIS_PROCESS in str(obstacle) or db.stat().st_size > MAX_COPIED_BYTES:
        raise obstacle
    copy = Path(stack.enter_context(TemporaryDirectory()), db.name)
    if not _copied_at_rest(db.resolve(), copy):
        raise obstacle
    return copy


def _copied_at_rest(db: Path, copy: Path) -> bool:
    """If nothing changed meanwhile, the copy is what a crash would leave, which DuckDB opens."""

    def state() -> dict[str, tuple[int, int]]:
        files = {suffix: Path(f"{db}{suffix}") for suffix in ("", ".wal")}
        stats = {suffix: file.stat() for suffix, file in files.items() if file.exists()}
        return {suffix: (stat.st_size, stat.st_mtime_ns) for suffix, stat in stats.items()}

    try:
        before = state()
        time.sleep(0.02)  # Longer than a tick of the file system's clock.
        for suffix in before:
            shutil.copyfile(f"{db}{suffix}", f"{copy}{suffix}")
        return state() == before
    except OSError:
        return False
