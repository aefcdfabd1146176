"""Notices checkpoints in a folder once their writer has finished with them."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from evalsvc.checkpoints.find import find_checkpoints, is_checkpoint
from evalsvc.checkpoints.reading import specs_beside
from evalsvc.system.files import STORE_FOLDER_SUFFIX

FileStamp = tuple[tuple[int, int, int], ...]


class Arrivals:
    """Polls, because network file systems and container mounts send no events."""

    def __init__(self, folder: Path, settle_seconds: float, rules: Sequence[Path] = ()) -> None:
        """Every checkpoint is offered again when one of the files in `rules` changes."""
        self._folder, self._settle_seconds, self._rules = folder, settle_seconds, rules
        self._given: dict[Path, FileStamp] = {}
        self._settling: dict[Path, tuple[FileStamp, float]] = {}

    @property
    def expects_more(self) -> bool:
        return any(_is_checkpoint(path) for path in self._settling)

    def ready(self) -> Iterator[Path]:
        """New or changed checkpoints that have stood still, in the order of training."""
        now, earlier = time.monotonic(), self._settling
        self._settling, still = {}, {}
        for path in self._files():
            if (stamp := self._stamp(path)) and stamp != self._given.get(path):
                before, since = earlier.get(path, ((), now))
                self._settling[path] = (stamp, since if stamp == before else now)
                if stamp == before and now - since >= self._settle_seconds:
                    still[path] = stamp
        checkpoints = set(filter(_is_checkpoint, still))
        for path in [*find_checkpoints(sorted(checkpoints)), *still.keys() - checkpoints]:
            if self._stamp(path) == still[path]:  # Those before it may have taken minutes.
                self._given[path] = self._settling.pop(path)[0]
                if path in checkpoints:
                    yield path

    def _stamp(self, path: Path) -> FileStamp:
        """Changes with the file, the spec beside it or the rules. Empty if the file has gone."""
        with suppress(OSError):
            files = (path, *specs_beside(path), *filter(Path.is_file, self._rules))
            # A copy can keep the time of modification, but not that of the last change.
            return tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, files))
        return ()

    def _files(self) -> Iterator[Path]:
        for parent, folders, names in os.walk(self._folder):
            folders[:] = [
                name
                for name in folders
                if name[0] != "." and not name.endswith(STORE_FOLDER_SUFFIX)
            ]
            yield from (Path(parent, name) for name in names)


def _is_checkpoint(path: Path) -> bool:
    with suppress(OSError):
        return is_checkpoint(path)
    return False
