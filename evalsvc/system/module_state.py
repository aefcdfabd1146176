"""Gives workers the values that the user's modules hold in the calling process.

A worker imports those modules anew, and so would lack whatever the script has set in them.
"""

import os
import pickle
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from importlib import import_module
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

from evalsvc.system.child_process import pickled
from evalsvc.system.content_hash import Walk, instructions, later_edit, variables_used
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import AnyGenerator
from evalsvc.system.user_code import running

Run = Callable[[Callable[[], Any]], Any]
Variable = tuple[Any, ...]
"""A module's name, then the attributes, and the keys in 1-tuples, that lead from it to a value."""
_LONGEST_SEARCHED, _DEEPEST = 500, 8

_changed = set[Variable]()
"""Once sent, a variable is always sent: a warm worker no longer has its module's value."""
_of_each_process: dict[Variable, Any] = {}
"""A process id, a port or a scratch folder is another at each import, and must stay so."""
_flags = set[str]()
"""The names that one function both reads and sets, as it does a guard of its set-up."""
_installed = set[bytes]()


class _Survey(Walk):
    """Visits what a hash would, but for bulk data, and notes the variables on the way."""

    def __init__(self, root: object) -> None:
        super().__init__(root)
        self.generators: list[Any] = []
        self._noted: dict[str, set[Variable]] = defaultdict(set)
        self._imported = set[str]()
        self.hash(root)

    def variables(self) -> dict[Variable, Any]:
        """Of the modules that a worker imports. A lambda alone is sent with its globals."""
        found: dict[Variable, Any] = {}
        for module in self._imported:
            scope = getattr(sys.modules.get(module), "__dict__", {})
            if module != "__main__" and scope.get("__spec__") and not later_edit(scope):
                for variable in self._noted[module]:
                    with suppress(AttributeError, KeyError):
                        value = _value(variable)
                        if isinstance(value, FunctionType) or not variable[-1].endswith("__"):
                            found.update(self._with_its_own(variable, value, ()))
        return found

    def _with_its_own(
        self, variable: Variable, value: Any, outer: tuple[Any, ...]
    ) -> Iterator[tuple[Variable, Any]]:
        """A function is pickled by its name, which leaves out the values that it holds."""
        yield variable, value
        own: list[Variable] = [("__func__",)] * isinstance(value, staticmethod | classmethod)
        if isinstance(value, FunctionType) and self._reads(value.__module__) and value not in outer:
            cells = range(len(value.__closure__ or ()))
            own += [(name,) for name in ("__defaults__", "__kwdefaults__", *vars(value))]
            own += [("__closure__", (cell,), "cell_contents") for cell in cells]
        for steps in own:
            with suppress(ValueError):  # The cell is empty.
                held = reduce(_member, steps, value)
                yield from self._with_its_own((*variable, *steps), held, (*outer, value))

    def _parts(self, value: Any) -> Iterator[object]:
        of_torch = type(value).__name__ == "Generator" and hasattr(type(value), "manual_seed")
        if of_torch or isinstance(value, AnyGenerator):
            self.generators.append(value)
        elif type(value) in (list, tuple, dict):
            if len(value) <= _LONGEST_SEARCHED:
                yield from value.values() if isinstance(value, dict) else value
        elif not hasattr(type(value), "__dlpack__"):
            if "_ezpickle_args" in (held := getattr(value, "__dict__", {})):
                yield held  # Its pickle holds only its arguments.
            yield from super()._parts(value)

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        names = [*variables_used(code).keys() & scope.keys(), code.co_qualname]
        self._note(scope.get("__name__", ""), names, imported="<" not in code.co_qualname)
        if self._reads(scope.get("__name__")):
            _flags.update(_flags_of(code))
        yield from super()._function(function)

    def _as_used(self, value: object, attributes: set[str]) -> object:
        if isinstance(value, ModuleType):
            self._note(value.__name__, attributes)
        return super()._as_used(value, attributes)

    def _namespace(self, value: type | ModuleType) -> Iterator[object]:
        if isinstance(value, ModuleType):
            self._note(value.__name__, vars(value))
        elif "<" not in value.__qualname__:
            self._note(value.__module__, (f"{value.__qualname__}.{name}" for name in vars(value)))
        yield from super()._namespace(value)

    def _note(self, module: str, names: Iterable[str], *, imported: bool = True) -> None:
        if self._reads(module):
            self._imported.update([module] * imported)
            self._noted[module].update((module, *name.split(".")) for name in names)


def _flags_of(code: CodeType) -> Iterator[str]:
    for steps in instructions(code):
        read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_ATTR")}
        yield from read & {one.argval for one in steps if one.opname.startswith("STORE")}


class _Fingerprint(Walk):
    """Of one variable: what its functions read are variables of their own."""

    def _function(self, function: FunctionType) -> Iterator[object]:
        yield function.__code__
        yield from super()._function(function)


def _fingerprint(value: Any) -> str:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    value = value.__code__ if isinstance(value, FunctionType) else value
    return _Fingerprint(value, code=False).hash(value)


def generators_of(root: object) -> list[Any]:
    """The random generators that its code can reach, in a fixed order."""
    return _Survey(root).generators


@dataclass(frozen=True, slots=True)
class ModuleValues:
    """A snapshot of some variables, in one pickle, so that two names for an object stay one."""

    variables: frozenset[Variable] = frozenset()
    _pickle: bytes = field(default=b"", repr=False)
    _token: bytes = b""
    _flags: frozenset[Variable] = frozenset()

    def install(self, set_up: Callable[[], None] | None = None) -> None:
        """Once in each other process. `set_up` runs before a flag can say that it already has."""
        if self.variables and self._token not in _installed:
            if set_up and self._flags:
                self._assign_all(but=self._flags)
                with suppress(BadInput):  # If it fails with the flags too, playing will say so.
                    set_up()
            self._assign_all()
            _installed.add(self._token)

    def _assign_all(self, but: Collection[Variable] = ()) -> None:
        with running("Setting the variables that your script has changed"):
            for variable, sent in pickle.loads(self._pickle):
                if variable not in but:
                    _assign(variable, sent)


def changed_values(
    roots: Iterable[object], run: Run, anew: Run, also: Iterable[Variable] = ()
) -> ModuleValues:
    """Those that their code reads and a worker lacks. `run` has a warm one; `anew` starts one."""
    here = {variable: _value(variable) for variable in also}
    for root in roots:  # One by one, since a library counts only for a root that it defines.
        here |= _Survey(root).variables()
    own = {one for one, value in _of_each_process.items() if here.get(one) is value}
    asked = [*here.keys() - _changed - own]
    warm = run(partial(_fingerprints, asked)) if asked else {}
    differing = {one for one in warm if warm[one] != _fingerprint(here[one])}
    names = [one for one in differing if _may_be_of_each_process(one, here[one])]
    fresh = anew(partial(_fingerprints, names)) if names else {}
    if unsteady := [one for one in fresh if fresh[one] != warm[one]]:  # or changed by play
        again = anew(partial(_fingerprints, unsteady))
        own = {one for one in again if again[one] != fresh[one]}
        _of_each_process.update((one, here[one]) for one in own)
    _changed.update(differing - own)
    return _snapshot({one: here[one] for one in _changed & here.keys()})


def _may_be_of_each_process(variable: Variable, value: Any) -> bool:
    """Anything else that an import draws, such as a seed or a level, is sent."""
    named = re.search(r"(?i)(^|_)(port|pid|id)(_|$)", str(variable[-1]))
    if isinstance(value, str | PurePath):
        marks = rf"{os.getpid()}|{re.escape(tempfile.gettempdir())}|[0-9a-f]{{8}}|:\d{{4}}"
        return bool(named or re.search(marks, str(value)))
    return isinstance(value, int) and bool(named or value == os.getpid())


def values_known_to_have_changed() -> ModuleValues:
    """For playing a run again, where no worker is asked."""
    values = {}
    for variable in [*_changed]:
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            if not later_edit(vars(sys.modules[variable[0]])):
                values[variable] = _value(variable)
    return _snapshot(values)


def _snapshot(values: dict[Variable, Any]) -> ModuleValues:
    if not values:
        return ModuleValues()
    _installed.add(token := os.urandom(8))
    sent = [(variable, _sendable(values[variable])) for variable in sorted(values, key=len)]
    flags = frozenset(one for one, value in values.items() if value is True and one[-1] in _flags)
    return ModuleValues(frozenset(values), pickled(sent), token, flags)


@dataclass(frozen=True, slots=True)
class _InParts:
    """What holds a lock, a file or the like. A worker keeps its own, and takes the other parts."""

    kind: str
    parts: dict[Any, Any]
    fingerprint: str | None
    """Where it holds a library's handle, as to a loaded model, which the other parts describe."""


def _sendable(value: Any, outer: tuple[int, ...] = ()) -> Any:
    with suppress(Exception):
        pickled(value)
        return value
    held = {} if id(value) in outer or len(outer) > _DEEPEST else _contents(value)
    keys = range(len(held)) if isinstance(held, list) else held
    parts = {key: _sendable(held[key], (*outer, id(value))) for key in keys}
    handles = (held[key] for key in keys if isinstance(parts[key], _InParts))
    packages = {type(one).__module__.partition(".")[0] for one in handles if not _contents(one)}
    described = packages - sys.stdlib_module_names
    return _InParts(type(value).__qualname__, parts, _fingerprint(value) if described else None)


def _contents(value: Any) -> Any:
    return value if isinstance(value, dict | list) else getattr(value, "__dict__", {})


def _merged(ours: Any, sent: Any, variable: Variable) -> Any:
    if not isinstance(sent, _InParts):
        return sent
    held = _contents(ours)
    other_length = isinstance(held, list) and sent.parts and len(held) != len(sent.parts)
    replaced = sent.fingerprint and sent.fingerprint != _fingerprint(ours)
    if type(ours).__qualname__ != sent.kind or other_length or replaced:
        raise BadInput(
            f"{'.'.join(map(str, variable))} is not what its module sets it to, and holds a "
            f"{sent.kind} that cannot be sent to the workers. Open or load that inside the "
            'function. To play the file as it is, name the function as "MODULE:NAME".'
        )
    for key, part in sent.parts.items():
        held[key] = _merged(held[key] if isinstance(held, list) else held.get(key), part, variable)
    return ours


def _assign(variable: Variable, sent: Any) -> None:
    owner, name, ours = _value(variable[:-1]), variable[-1], None
    with suppress(AttributeError, KeyError, ValueError):
        ours = _member(owner, name)
    if (value := _merged(ours, sent, variable)) is not ours or value is None:
        if isinstance(name, tuple):
            owner[name[0]] = value
        else:
            setattr(owner, name, value)


def _value(variable: Variable) -> Any:
    return reduce(_member, variable[1:], import_module(variable[0]))


def _member(owner: Any, step: Any) -> Any:
    if isinstance(step, tuple):
        return owner[step[0]]
    return vars(owner)[step] if isinstance(owner, type) else getattr(owner, step)


def _fingerprints(variables: Collection[Variable]) -> dict[Variable, str | None]:
    found: dict[Variable, str | None] = {}
    for module in {variable[0] for variable in variables}:
        with suppress(BadInput), running(module):  # If it cannot be imported, playing will say so.
            import_module(module)
            for variable in (one for one in variables if one[0] == module):
                found[variable] = None
                with suppress(AttributeError, LookupError, TypeError, ValueError):
                    found[variable] = _fingerprint(_value(variable))
    return found
