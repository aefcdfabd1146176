"""The files that the user's environments and functions have read in this process, hashed."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from evalsvc.system import child_process
from evalsvc.system.files import file_sha256

MAX_FILES = 256
TOO_MANY = {"": ""}
"""Never counts as unchanged."""
NOT_DATA = ("/dev/", "/proc/", "/sys/")


class FilesRead:
    def __init__(self) -> None:
        self._opened: set[str] = set()
        self._hashes: dict[str, str | None] = {}

    def note(self, path: str) -> None:
        if not path.endswith((".py", ".pyc")) and len(self._hashes) <= MAX_FILES:
            self._opened.add(os.path.abspath(path))  # noqa: PTH100

    def hashes(self) -> dict[str, str | None]:
        """All so far, since the code may keep what it read for an earlier episode."""
        while self._opened:
            if not (path := self._opened.pop()).startswith(NOT_DATA):
                self._hashes[path] = _content(path)
        return dict(TOO_MANY if len(self._hashes) > MAX_FILES else self._hashes)


BY_ENVS, BY_AGENTS = FilesRead(), FilesRead()
_in_an_agent = False


@cache
def watch_data_files() -> None:
    """Python tells of each file that it opens. A compiled library's own reads are not seen."""
    sys.addaudithook(_on_event)


@contextmanager
def agent_reading() -> Iterator[None]:
    """The files that are opened meanwhile, such as weights, are a function agent's."""
    global _in_an_agent
    watch_data_files()
    _in_an_agent = True
    try:
        yield
    finally:
        _in_an_agent = False


def are_unchanged(files: Mapping[str, str | None]) -> bool:
    return all(_content(path) == sha256 for path, sha256 in files.items())


def portable(files: Mapping[str, str | None]) -> dict[str, str | None]:
    """Those under this folder by their relative paths, which another checkout shares."""
    here = f"{Path.cwd()}{os.sep}"
    return {path.removeprefix(here): files[path] for path in sorted(files)}


def edited_file(files: Mapping[str, str | None]) -> str | None:
    """A file that is gone shows nothing, since another machine may keep it elsewhere."""
    return next((path for path in files if _content(path) not in (None, files[path])), None)


def were_edited(files: Mapping[str, str | None]) -> bool:
    """Or were too many to follow."""
    return "" in files or edited_file(files) is not None


def _on_event(event: str, details: tuple[Any, ...]) -> None:
    if event in ("open", "sqlite3.connect") and (_in_an_agent or _in_the_environment()):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_CREAT)
        if not writes and isinstance(details[0], str | bytes | os.PathLike):
            (BY_AGENTS if _in_an_agent else BY_ENVS).note(os.fsdecode(details[0]))


def _in_the_environment() -> bool:
    return child_process.position[child_process.STEP] != child_process.IDLE


def _content(path: str) -> str | None:
    """None for a file that is not there, which an environment may also have looked for."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            status = Path(path).stat()
            return _hashed(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    return None


@lru_cache(4 * MAX_FILES)
def _hashed(path: str, version: object) -> str:
    return file_sha256(Path(path))
