"""The one place that imports code which a user names. No file's content may reach it."""

import ctypes
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from threading import RLock, current_thread, get_ident, main_thread
from typing import Any, NoReturn

from evalsvc.system.errors import BadInput, EvalsvcError

Code = str | Callable[..., Any]
"""The user's own code: `MODULE:FACTORY`, or from Python the callable itself."""
_LIBC, _redirecting = ctypes.CDLL(None), RLock()


def load_code(code: Code) -> Callable[..., Any]:
    """The callable that `MODULE:FACTORY` names, looking in the current folder too."""
    if not isinstance(code, str):
        return code
    if ":" not in code:
        raise BadInput(f"{code!r} names no factory. Write MODULE:FACTORY, such as nets:build.")
    with _loading(code):
        factory: Callable[..., Any] = pkgutil.resolve_name(code)
    if not callable(factory):
        raise BadInput(f"{code} is not callable. Name a function or a class.")
    return factory


def load_module(module: str) -> None:
    with _loading(module):
        import_module(module)


def _loading(name: str) -> AbstractContextManager[None]:
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    advice = "Run from the folder that holds the module, or install it."
    return running(f"Cannot load {name}: it", advice)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
    """What the user's code prints, from Python or from C, must not spoil `--json`."""
    with _redirecting, redirect_stdout(sys.stderr), ExitStack() as undo:
        undo.callback(os.close, kept := os.dup(1))
        undo.callback(os.dup2, kept, 1)
        undo.callback(_LIBC.fflush, None)
        os.dup2(2, 1)
        yield


@contextmanager
def running(name: str, advice: str = "Fix it, and run the command again.") -> Iterator[None]:
    """A failure of the user's code is bad input. So is an exit, which could look like a pass."""
    try:
        with prints_to_stderr(), _catchable_exit():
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
    module = getattr(code, "__module__", type(code).__module__)
    return f"{module}:{getattr(code, '__qualname__', type(code).__name__)}"
