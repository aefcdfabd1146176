"""The size limit of the cache: whole folders go, least recently used first."""

import json
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

LIMIT_VARIABLE = "EVALSVC_CACHE_GB"
DEFAULT_LIMIT_GB = 10.0
IN_USE_SECONDS = 15 * 60
"""A folder changed this recently may belong to an evaluation that is still going."""
ABANDONED_SECONDS = 24 * 60 * 60


class CachedFolder(NamedTuple):
    used_at: float
    size_bytes: int
    folder: Path


def limit_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE, "").strip() or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 1e9)
    raise BadInput(f"{LIMIT_VARIABLE} is {text!r:.80}. Set it to a number of GB, such as 2.5.")


def entries(files: Path) -> list[CachedFolder]:
    """Oldest first. Only folders that changed since the last call are measured again."""
    memo_file = files / "cache-sizes.json"
    memo = {}
    with suppress(OSError, ValueError):
        memo = json.loads(memo_file.read_bytes())
    found = []
    for folder in files.glob("cache/*"):
        with suppress(FileNotFoundError):  # Another process may be trimming or writing.
            used_at = folder.stat().st_mtime
            measured_at, size = memo.get(folder.name, (None, 0))
            if measured_at != used_at:
                size = sum(file.stat().st_size for file in folder.rglob("*"))
            found.append(CachedFolder(used_at, size, folder))
    if found:
        with suppress(OSError), atomic_path(memo_file, durable=False) as partial:
            partial.write_text(json.dumps({entry.folder.name: entry[:2] for entry in found}))
    return sorted(found)


def trim(files: Path, limit: int, spare_seconds: float = IN_USE_SECONDS) -> None:
    """Also removes what killed processes left half written."""
    found = entries(files)
    excess = sum(entry.size_bytes for entry in found) - limit
    for entry in found:
        if excess > 0 and older_than(entry.folder, spare_seconds):
            shutil.rmtree(entry.folder, ignore_errors=True)
            excess -= entry.size_bytes
    for folder in files.glob("staging/*"):
        if older_than(folder, ABANDONED_SECONDS if spare_seconds else IN_USE_SECONDS):
            shutil.rmtree(folder, ignore_errors=True)


def older_than(path: Path, seconds: float) -> bool:
    try:
        return time.time() - path.stat().st_mtime >= seconds
    except FileNotFoundError:
        return False
