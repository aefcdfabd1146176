"""Compiles the search's loops. Without Numba, the same code gives the same bits more slowly."""

from collections.abc import Callable
from typing import Any, cast


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """It may call only compiled functions of its own file, since the cache watches no other."""
    try:
        from numba import njit
    except ImportError:
        return function
    try:
        return cast(Function, njit(cache=True)(function))
    except RuntimeError:  # no folder for the cache can be written
        return cast(Function, njit(function))
