"""Whether a cluster worker has the same copy of the user's modules as the client."""

import hashlib
import sys
from contextlib import suppress
from pathlib import Path

from evalsvc.envs.maker import EnvMaker
from evalsvc.system.content_hash import users_modules
from evalsvc.system.user_code import Code, load_code, running


def module_hashes(factory: Code) -> dict[str, str]:
    """Of the user's modules that this process has loaded, by name."""
    named = factory.code if isinstance(factory, EnvMaker) else factory
    return {name: sha for name in users_modules(load_code(named)) if (sha := _file_hash(name))}


def differing_modules(factory: Code, hashes: dict[str, str], _worker: object) -> list[str]:
    """Of those that making the environment loads here."""
    with running("Closing the environment"):
        load_code(factory)().close()
    return [name for name, sha in hashes.items() if _file_hash(name) not in (None, sha)]


def _file_hash(module: str) -> str | None:
    with suppress(KeyError, OSError):
        if (file := Path(vars(sys.modules[module]).get("__file__") or "")).suffix == ".py":
            return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return None
