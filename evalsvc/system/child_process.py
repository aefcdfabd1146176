"""Runs a generator in a child process while this one draws. The emulator holds the GIL.

multiprocessing would either fork our threads or import the user's main script again.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from evalsvc.system.errors import EvalsvcError, MachineError

Item = TypeVar("Item")


@contextmanager
def in_child_process(generate: Callable[[], Iterator[Item]]) -> Iterator[Iterator[Item]]:
    """Starts at once. `generate` and its items must pickle, and its errors are raised here."""
    with tempfile.TemporaryFile() as task:
        pickle.dump(generate, task)
        task.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=task,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C reaches only the parent, which then ends the child
        )
    with child:
        assert child.stdout
        try:
            yield _received(child.stdout)
        finally:
            child.kill()


def _received(pipe: IO[bytes]) -> Iterator[Any]:
    while True:
        try:
            item = pickle.load(pipe)
        except (EOFError, pickle.UnpicklingError):
            raise MachineError("The replay's process died. Check free memory, and retry.") from None
        if isinstance(item, StopIteration):
            return
        if isinstance(item, EvalsvcError):
            raise item
        yield item


def _serve() -> None:
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the pipe

    def send(item: object) -> None:
        pickle.dump(item, pipe)
        pipe.flush()

    try:
        for item in pickle.load(sys.stdin.buffer)():
            send(item)
        send(StopIteration())
    except EvalsvcError as error:
        send(error)


if __name__ == "__main__":
    _serve()
