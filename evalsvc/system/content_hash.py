"""Hashes a Python object by what it holds and does, and never by its name or its address."""

import dis
import hashlib
import importlib.util
import marshal
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, cached_property, lru_cache, partial
from importlib.machinery import ModuleSpec
from itertools import chain, pairwise
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from evalsvc.system.files import file_sha256
from evalsvc.system.global_random import AnyGenerator

VERSIONED = {"evalsvc", "gymnasium", "ale_py"}
"""A run records the versions of these, and a stock game's protocol does not follow them either."""
_MANY = 500
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_BOOKKEEPING = {"_abc_impl", "_np_random"}
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR")

_as_first_seen: dict[int, tuple[ModuleSpec, str]] = {}


def content_hash(root: object, *, code: bool = True) -> str:
    """Of the values that `root` carries and, with `code`, of all the user's code that it reaches.

    A library counts by its name, unless `root` is defined in it.
    """
    return Walk(root, code).hash(root)


def users_modules(root: object) -> list[str]:
    """The loaded modules whose code would count for `root`, were it to reach them."""
    reads = cache(Walk(root)._reads)
    loaded = [name for name, one in list(sys.modules.items()) if isinstance(one, ModuleType)]
    return [name for name in loaded if not name.startswith("__") and reads(_package(name))]


def _home(root: object) -> str:
    return _package(getattr(root.func if isinstance(root, partial) else root, "__module__", None))


class Walk:
    def __init__(self, root: object, code: bool = True) -> None:
        self._code, self._home = code, _home(root)

    def hash(self, root: object, outer: Mapping[int, tuple[int, object]] | None = None) -> str:
        sha, stack = hashlib.sha256(), [root]
        self._seen = seen = dict(outer or {})  # It keeps each object, so no id is used twice.
        while stack:
            value = stack.pop()
            if type(value) in _PLAIN:
                text = value if isinstance(value, bytes) else ascii(value).encode()
            elif id(value) in seen:
                text = b"again %d" % seen[id(value)][0]
            else:
                if not isinstance(value, tuple | frozenset):  # Python shares these at will.
                    seen[id(value)] = (len(seen), value)
                parts: list[object] = []
                with suppress(Exception):  # An object that hides its content counts by its type.
                    parts += self._parts(value)
                text = b"parts %d" % len(parts)
                stack += parts
            sha.update(b"%s %d %s" % (type(value).__name__.encode(), len(text), text))
        return sha.hexdigest()

    def _parts(self, value: Any) -> Iterator[object]:
        if type(value) in (list, dict) and len(value) > _MANY:
            with suppress(ValueError):  # Plain data, a hundred times faster.
                yield marshal.dumps(value, 2)
                return
        if type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, MappingProxyType):
            yield from (item for item in value.items() if item[0] not in _BOOKKEEPING)
        elif isinstance(value, set | frozenset):
            yield from sorted(copy(self).hash(one, self._seen) for one in value)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        elif isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, MethodType | BuiltinFunctionType):
            yield from (getattr(value, "__func__", value.__name__), value.__self__)
        elif isinstance(value, type | ModuleType):
            yield from self._namespace(value)
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif isinstance(value, cached_property):
            yield value.func
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, np.ndarray):
            data = value.tolist() if value.dtype.hasobject else value.tobytes()
            yield from (value.dtype.str, value.shape, data)
        elif not isinstance(value, AnyGenerator):
            yield type(value)
            yield from _state(value)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, variables = function.__code__, {}
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        if not self._reads(function.__globals__.get("__name__")):
            yield code.co_qualname if self._code else None
        else:
            variables = dict(function.__globals__)
            yield from (code, later_edit(function.__globals__))
            yield from self._imports(code, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        for name, attributes in variables_used(code).items():
            if name in variables and not name.startswith("__"):
                yield self._as_used(variables[name], attributes)

    def _as_used(self, value: object, attributes: set[str]) -> object:
        """Code that reads only `config.size` does not depend on `config.learning_rate`."""
        library = isinstance(value, ModuleType) and not self._reads(value.__name__)
        held = getattr(value, "__dict__", {})
        if library or isinstance(value, type) or not attributes <= held.keys():
            return value
        return [later_edit(held), *(held[name] for name in sorted(attributes))]

    def _namespace(self, value: type | ModuleType) -> Iterator[object]:
        module = value.__module__ if isinstance(value, type) else value.__name__
        if not self._reads(module):
            yield from (_package(module), value.__name__)
            return
        yield getattr(value, "__bases__", ())
        yield later_edit(getattr(sys.modules.get(module), "__dict__", {}))
        if not (file := vars(value).get("__file__") or ".py").endswith(".py"):
            yield file_sha256(Path(file))  # A compiled extension.
        for name, member in list(vars(value).items()):
            if isinstance(member, FunctionType) or not (name[:2] == "__" or name in _BOOKKEEPING):
                yield name, member

    def _imports(self, code: CodeType, scope: dict[str, Any]) -> Iterator[object]:
        """The user's modules that the code imports as it runs."""
        for steps in instructions(code):
            for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
                if step.opname == "IMPORT_NAME" and (level.argval or self._reads(step.argval)):
                    with suppress(Exception, SystemExit):  # The code may be ready for that.
                        yield __import__(step.argval, scope, None, names.argval, level.argval)

    def _reads(self, module: str | None) -> bool:
        package = _package(module)
        if not self._code or package in VERSIONED or package in sys.stdlib_module_names:
            return False
        return package == self._home or not _is_installed(package)


def _state(value: Any) -> Iterator[object]:
    """What pickling would keep of an object, or else its attributes."""
    held = getattr(value, "__dict__", {})
    if "__wrapped__" in held:  # A cache or a compiler, round a function.
        yield held["__wrapped__"]
        return
    try:
        # A tensor's pickle holds its address.
        state = [value.tolist()] if hasattr(value, "__dlpack__") else value.__reduce_ex__(4)
    except Exception:
        state = [held]
    for part in [state] if isinstance(state, str) else state:
        yield list(part) if isinstance(part, Iterator) else part


def later_edit(scope: Mapping[str, Any]) -> str | None:
    """The hash of a module's file once it has changed, since workers import it anew."""
    module, file = scope.get("__spec__"), Path(scope.get("__file__") or "")
    if module is None or scope["__name__"] == "__main__" or not file.is_file():
        return None
    now = file_sha256(file)
    return None if _as_first_seen.setdefault(id(module), (module, now))[1] == now else now


def variables_used(code: CodeType) -> dict[str, set[str]]:
    """The attributes that the code reads of each outer variable; "" where it takes the whole."""
    used = defaultdict(set)
    for steps in instructions(code):
        for step, following in pairwise(steps):
            if step.opname.startswith(_LOADS):
                reads_one = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                used[step.argval].add(following.argval if reads_one else "")
    return used


@lru_cache(1024)
def instructions(code: CodeType) -> list[list[dis.Instruction]]:
    """Its own, then those of each piece of code inside it."""
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    own = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [own, *chain.from_iterable(map(instructions, inner))]


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    with suppress(ValueError, ImportError):
        if spec := importlib.util.find_spec(package):
            place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
            return not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)
    return False
