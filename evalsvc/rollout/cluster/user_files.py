"""Whether a cluster worker has the same copy of the user's modules as the client."""

import hashlib
import pkgutil
import sys
from contextlib import suppress
from pathlib import Path

from evalsvc.agents.function import FunctionPolicy
from evalsvc.envs.maker import EnvMaker
from evalsvc.rollout.pool import Rollout
from evalsvc.system.content_hash import users_modules
from evalsvc.system.user_code import Code, load_code, running


def module_hashes(rollout: Rollout) -> dict[str, str]:
    """Of the user's modules that this process has loaded, by name."""
    factory = rollout.env_factory
    named = (factory.code if isinstance(factory, EnvMaker) else factory, _function(rollout))
    modules = {name for code in named if code for name in users_modules(_loaded(code))}
    return {name: sha for name in sorted(modules) if (sha := _file_hash(name))}


def differing_modules(rollout: Rollout, hashes: dict[str, str], _worker: object) -> list[str]:
    """Of those that the environment and the agent load here."""
    with running("Loading your code"):
        if rollout.env_factory:
            load_code(rollout.env_factory)().close()
        if function := _function(rollout):
            load_code(function)
    return [name for name, sha in hashes.items() if _file_hash(name) not in (None, sha)]


def _loaded(code: Code) -> object:
    """`load_code` redirects standard output, to which another thread may be printing a run."""
    known = isinstance(code, str) and code.partition(":")[0] in sys.modules
    return pkgutil.resolve_name(str(code)) if known else load_code(code)


def _function(rollout: Rollout) -> Code | None:
    return rollout.policy.code if isinstance(rollout.policy, FunctionPolicy) else None


def _file_hash(module: str) -> str | None:
    with suppress(KeyError, OSError):
        if (file := Path(vars(sys.modules[module]).get("__file__") or "")).suffix == ".py":
            return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    return None
