"""The one place that imports code which a user names. No file's content may reach it."""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from evalsvc.system.errors import BadInput, EvalsvcError

Code = str | Callable[..., Any]
"""The user's own code: `MODULE:FACTORY`, or from Python the callable itself."""


def load_code(code: Code) -> Callable[..., Any]:
    """The callable that `MODULE:FACTORY` names, looking in the current folder too."""
    if not isinstance(code, str):
        return code
    if ":" not in code:
        raise BadInput(f"{code!r} names no factory. Write MODULE:FACTORY, such as nets:build.")
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    advice = "Run from the folder that holds the module, or install it."
    with running(f"Cannot load {code}: it", advice):
        factory: Callable[..., Any] = pkgutil.resolve_name(code)
    if not callable(factory):
        raise BadInput(f"{code} is not callable. Name a function or a class.")
    return factory


@contextmanager
def running(name: str, advice: str = "Fix it, and run the command again.") -> Iterator[None]:
    """A failure of the user's code is bad input. So is an exit, which could look like a pass."""
    try:
        with redirect_stdout(sys.stderr):  # What it prints must not spoil `--json`.
            yield
    except EvalsvcError:
        raise
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {error!s:.500}".rstrip(": ")
        raise BadInput(f"{name} raised {what}. {advice}") from error


def code_name(code: Code) -> str:
    if isinstance(code, str):
        return code
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__name__)}"
