"""The one place that imports code which a user names. No file's content may reach it."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from threading import current_thread, get_ident, main_thread
from typing import Any, NoReturn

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
        # What it prints must not spoil `--json`.
        with redirect_stdout(sys.stderr), _catchable_exit():
            yield
    except EvalsvcError:
        raise
    except (Exception, SystemExit) as error:
        what = f"{type(error).__name__}: {error!s:.500}".rstrip(": ")
        raise BadInput(f"{name} raised {what}. {advice}") from error


@contextmanager
def _catchable_exit() -> Iterator[None]:
    """`os._exit` acts as `sys.exit` here, and as ever in a process that the code forks."""
    hard_exit, here = os._exit, (os.getpid(), get_ident())

    def exit_with(status: int) -> NoReturn:
        (sys.exit if (os.getpid(), get_ident()) == here else hard_exit)(status)

    if current_thread() is main_thread():  # Two threads could restore it out of order.
        os._exit = exit_with
    try:
        yield
    finally:
        if os._exit is exit_with:
            os._exit = hard_exit


def code_name(code: Code) -> str:
    if isinstance(code, str):
        return code
    return f"{code.__module__}:{getattr(code, '__qualname__', type(code).__name__)}"
