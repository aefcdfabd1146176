"""What the user's code reads from its modules. A worker imports those anew, and so lacks whatever
the calling script has set in them."""

import dis
import marshal
import pkgutil
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import chain, pairwise
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from evalsvc.system.content_hash import Walk, content_hash, instructions, later_edit, variables_used
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import AnyGenerator
from evalsvc.system.user_code import running

Run = Callable[[Callable[[], Any]], Any]
_LONGEST_SEARCHED = 500
_CHANGING = {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"}
_CHANGING |= {"popleft", "remove", "setdefault", "sort", "update"}


class _Survey(Walk):
    """Visits what a hash would, but for bulk data, and notes the variables on the way."""

    def __init__(self, root: object) -> None:
        super().__init__(root)
        self.used: dict[str, set[str]] = defaultdict(set)
        """By MODULE:NAME, the attributes that are read of each; "" where it is taken whole."""
        self.generators: list[Any] = []
        self._writes: dict[str, set[str]] = defaultdict(set)
        self._methods, self._mentioned = set[str](), set[str]()
        self.hash(root)

    def written(self) -> set[str]:
        """A public method that none of its code calls, such as a setter, is the script's."""
        unused = self._methods - self._mentioned
        return {name for by, names in self._writes.items() if by not in unused for name in names}

    def holds_settings(self, value: object) -> bool:
        """A namespace, or an object of the user's that no method changes once it is made."""
        if not self._reads(type(value).__module__):
            return isinstance(value, SimpleNamespace | Namespace)
        return not any(
            step.opname == "STORE_ATTR"
            for kind in type(value).__mro__
            for name, method in vars(kind).items()
            if isinstance(method, FunctionType) and name not in ("__init__", "__post_init__")
            for step in chain(*instructions(method.__code__))
        )

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, MethodType):
            self._mentioned.add(value.__name__)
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
        if self._reads(scope.get("__name__")):
            self._writes[code.co_name].update(_written(code))
            steps = chain(*instructions(code))
            self._mentioned.update(step.argval for step in steps if isinstance(step.argval, str))
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            # A default that can be changed in place is still the module's own object.
            shared = {id(one) for one in defaults if type(one).__module__ != "builtins"}
            shared |= {id(one) for one in defaults if isinstance(one, list | dict | set)}
            as_default = {name: {""} for name, one in [*scope.items()] if id(one) in shared}
            for name, attributes in (variables_used(code) | as_default).items():
                # A lambda or a closure is sent with its globals.
                if name in scope and "<" not in code.co_qualname:
                    self._note(scope["__name__"], name, attributes)
        yield from super()._function(function)

    def _as_used(self, value: object, attributes: set[str]) -> object:
        if isinstance(value, ModuleType):
            for name in attributes:
                self._note(value.__name__, name, {""})
        return super()._as_used(value, attributes)

    def _namespace(self, value: type | ModuleType) -> Iterator[object]:
        module, prefix = value.__name__, ""
        if isinstance(value, type):
            module, prefix = value.__module__, f"{value.__qualname__}."
            for kind in value.__mro__:  # A library calls the methods that it declares.
                names = self._methods if self._reads(kind.__module__) else self._mentioned
                names.update(name for name in vars(kind) if not name.startswith("_"))
        for name in vars(value) if self._reads(module) else ():
            self._note(module, prefix + name, {""})
        yield from super()._namespace(value)

    def _note(self, module: str, name: str, attributes: set[str]) -> None:
        scope = getattr(sys.modules.get(module), "__dict__", {})
        imported = module != "__main__" and scope.get("__spec__") and self._reads(module)
        if imported and name and "__" not in name and not later_edit(scope):
            self.used[f"{module}:{name}"] |= attributes


def generators_of(root: object) -> list[Any]:
    """The random generators that its code can reach, in a fixed order."""
    return _Survey(root).generators


def refuse_changed_variables(root: object, run: Run, anew: Run, *, objects: bool) -> None:
    """`run` has a warm worker, and `anew` starts one. Without `objects`, only plain data counts.

    A variable that the code itself writes is its state, and no setting.
    """
    survey, here = _Survey(root), dict[str, Any]()
    written = survey.written()
    for name, attributes in survey.used.items():
        with suppress(Exception):
            value = pkgutil.resolve_name(name)
            is_code = isinstance(value, type | ModuleType) or hasattr(type(value), "__get__")
            if is_code:
                continue
            held = getattr(value, "__dict__", {}).keys()
            if attributes <= held:
                here |= {f"{name}.{one}": getattr(value, one) for one in sorted(attributes)}
            elif not (objects or _is_plain(value)) and survey.holds_settings(value):
                here |= {f"{name}.{one}": getattr(value, one) for one in held}
            else:
                here[name] = value
    ours = {
        name: content_hash(value, code=False)
        for name, value in here.items()
        if written.isdisjoint(name.partition(":")[2].split(".")) and (objects or _is_plain(value))
    }
    warm = run(partial(_hashes, [*ours])) if ours else {}
    differing = [name for name in warm if warm[name] != ours[name]]
    for name, fresh in (anew(partial(_hashes, differing)) if differing else {}).items():
        # A time or a process id is another at each import. So are a new network's weights.
        steady = fresh == warm[name] or (objects and type(here[name]) not in (int, float, str))
        if steady and fresh != ours[name]:
            raise BadInput(
                f"{name.replace(':', '.')} is not what its module sets it to, and the workers "
                "import that module anew, so they would play with another value. Pass the value "
                "as an argument, as with functools.partial. To play the file as it is, name the "
                'function as "MODULE:NAME".'
            )


def _hashes(names: Collection[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(BadInput), running(name):  # If it cannot be imported, playing will say so.
            found[name] = content_hash(pkgutil.resolve_name(name), code=False)
    return found


def _is_plain(value: Any) -> bool:
    with suppress(ValueError):
        return isinstance(value, np.ndarray | PurePath | Enum) or bool(marshal.dumps(value))
    if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_SEARCHED:
        with suppress(RecursionError):
            return all(map(_is_plain, value.values() if type(value) is dict else value))
    return False


def _written(code: CodeType) -> Iterator[str]:
    """The names that it assigns, or changes in place. `self.x += 1` sets no shared variable."""
    for steps in instructions(code):
        changed = {
            _start(step)
            for step in steps
            if step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
            or (step.opname == "LOAD_ATTR" and step.argval in _CHANGING)
        }
        own = {
            _start(step)
            for before, step in pairwise(steps)
            if step.opname in ("STORE_ATTR", "COPY") and _last_loaded(before) == "self"
        }
        for step in steps:
            assigns = step.opname == "STORE_GLOBAL" or (
                step.opname == "STORE_ATTR" and _start(step) not in own
            )
            if assigns or (step.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and _start(step) in changed):
                yield step.argval


def _last_loaded(step: dis.Instruction) -> object:
    return step.argval[-1] if step.opname.count("_FAST") == 2 else step.argval


def _start(step: dis.Instruction) -> object:
    """Where its expression begins, which `a.b[c] = d` shares with `a` and `a.b`."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)
