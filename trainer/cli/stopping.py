"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """The signals received so far. They end nothing, so a save is never cut short."""
    received: list[int] = []
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in SIGNALS]
    try:
        yield received
    finally:
        for kind, handler in zip(SIGNALS, before, strict=True):
            signal.signal(kind, handler)
