"""The Python functions that a caller has given as agents, by the names that stand for them.

Only what was typed on the command line or passed from Python comes here. So no name that is
read from a file or a request ever imports code.
"""

import re
from pathlib import Path
from types import MethodType
from typing import Any

from evalsvc.system.user_code import Code, code_name

_NAMES_CODE = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")
_given: dict[str, Code] = {}


def admitted(source: Any) -> Path | None:
    """A name to use where a checkpoint's would go, if `source` is a callable or MODULE:NAME."""
    if isinstance(source, str):
        if not _NAMES_CODE.fullmatch(source) or Path(source).exists():
            return None
    elif not callable(source) or hasattr(source, "named_parameters"):  # a torch module gives Q
        return None
    name, number = code_name(source), 1
    while not _is_same(_given.setdefault(name, source), source):  # as for two lambdas
        name = f"{code_name(source)}#{(number := number + 1)}"
    return Path(name)


def _is_same(known: Code, source: Code) -> bool:
    """An object's own `==` may raise, or overlook what it plays by."""
    return known is source or (type(known) is type(source) in (str, MethodType) and known == source)


def function_named(path: Path | str) -> Code | None:
    return _given.get(str(path))
