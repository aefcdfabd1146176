"""Reading settings files and writing files whole."""

import hashlib
import os
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalsvc.system.errors import BadInput

DEFAULT_DB = Path("evidence/evalsvc.duckdb")
STORE_FOLDER_SUFFIX = ".files"
"""Of the folder beside a store. It holds models and records, which no search should find."""
USERS_OWN_KEYS = ("env_kwargs", "min_info", "max_info")
"""Tables whose keys are kept as they are typed."""
MAX_SETTINGS_BYTES = 1 << 20
CHECKSUM_BYTES = 32


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML file that a person typed, with its keys in lower case and `-` read as `_`."""
    try:
        if not path.is_file():
            raise BadInput(f"{path} is not a file. Check the path.")
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise BadInput(f"{path} is over 1 MiB, so it is not a settings file. Check the path.")
        return _plain_keys(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(
            f'{path} is not valid TOML: {error}. Write lines such as env = "CartPole-v1".'
        ) from None


def _plain_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in plain:
            raise BadInput(f"{path} sets {name} twice, in two spellings. Keep one.")
        nested = isinstance(value, dict) and name not in USERS_OWN_KEYS
        plain[name] = _plain_keys(value, path) if nested else value
    return plain


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """A hidden name to write to, which replaces `path` only when the block succeeds.

    `durable` flushes to the disk first; leave it off only for what can be made again.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        yield partial
        if durable:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_cached(path: Path, content: bytes) -> None:
    """For what can be made again: `read_cached` notices any damage, so nothing is flushed."""
    whole = _checksum(path, content) + content
    try:
        with path.open("xb") as file:
            file.write(whole)
    except (FileExistsError, FileNotFoundError):  # Someone may be reading the old one.
        with atomic_path(path, durable=False) as partial:
            partial.write_bytes(whole)


def read_cached(path: Path) -> bytes | None:
    """None if the file is missing or damaged, or was written under another name."""
    with suppress(OSError):
        whole = path.read_bytes()
        if whole[:CHECKSUM_BYTES] == _checksum(path, content := whole[CHECKSUM_BYTES:]):
            return content
    return None


def _checksum(path: Path, content: bytes) -> bytes:
    sha = hashlib.sha256(ascii(str(path).split("/")[-2:]).encode())
    sha.update(content)
    return sha.digest()
