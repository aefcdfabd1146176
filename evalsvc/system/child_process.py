"""The one way to start and watch a child process.

A fresh interpreter, the launcher, forks the children. It reports how each one ends, and kills them
all when the parent goes. `multiprocessing` would fork our threads or run the user's script again.
"""

import fcntl
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from evalsvc.system.errors import BadInput, EvalsvcError, MachineError, explained

Target = Callable[["Channel"], None]
IDLE, RUNNING = -2, -(2**31)
SEED, STEP, STATUS, IN_AGENT, FIELDS = 0, 1, 2, 3, 8
"""A child's numbers in shared memory. Eight of them fill a cache line."""

position = memoryview(bytearray(8 * FIELDS)).cast("q")
"""Where this process is in the user's code: `STEP` is -1 in a reset, and else `IDLE`."""


class ChildDied(MachineError):
    def __init__(self, status: int) -> None:
        self.status = status
        self.how = f"exited with status {status}"
        if status < 0:
            self.how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        super().__init__(f"A child process {self.how}. Check free memory, and run it again.")


def pickled(message: object) -> bytes:
    """The user's code is the only part of a message that can fail to pickle."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(message))
    except (TypeError, pickle.PicklingError) as error:
        raise BadInput(
            f"Your code cannot be sent to the worker processes: {error}. "
            'Put it in a module, and name it as "MODULE:FACTORY".'
        ) from None


class Channel:
    """One end of the link between a parent and a child."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: object) -> None:
        self.send_bytes(pickled(message))

    def receive(self) -> Any:
        """The next message. One that is an error is raised."""
        message = pickle.loads(self.receive_bytes())
        if isinstance(message, EvalsvcError):
            raise message
        return message

    def send_bytes(self, message: bytes) -> None:
        self.connection.send_bytes(message)

    def receive_bytes(self) -> bytes:
        return self.connection.recv_bytes()


class Child(Channel):
    """The parent's end. Once the child has ended, using it raises `ChildDied`."""

    def __init__(self, connection: Connection, shared: memoryview) -> None:
        super().__init__(connection)
        self.position = shared
        self._seen, self._seen_at, self._stuck_seconds = (0, IDLE, 0), 0.0, 0.0

    def send_bytes(self, message: bytes) -> None:
        with suppress(ConnectionError):  # the next `receive` says how it ended
            super().send_bytes(message)

    def receive_bytes(self) -> bytes:
        try:
            return super().receive_bytes()
        except (EOFError, OSError):
            status = self.position[STATUS]
            raise ChildDied(-signal.SIGKILL if status == RUNNING else status) from None

    def stuck_seconds(self) -> float:
        """How long it has been in one call of the user's code. Ask at least once a second."""
        here = (self.position[SEED], self.position[STEP], self.position[IN_AGENT])
        now = time.monotonic()
        if here != self._seen or here[1] == IDLE:
            self._stuck_seconds = 0.0
        else:  # time in which the whole machine stood still is no hang
            self._stuck_seconds += min(now - self._seen_at, 1.0)
        self._seen, self._seen_at = here, now
        return self._stuck_seconds


class Children:
    """`targets` is called once, in the launcher, so the children share what it imports and opens.

    Each child leads a process group, which ends with it. Ctrl-C reaches only the parent.
    """

    def __init__(
        self,
        targets: Callable[[], Sequence[Target]],
        count: int,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        ours, theirs = zip(*(Pipe() for _ in range(count + 1)), strict=True)
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        with tempfile.TemporaryFile() as file:
            file.write(bytes(8 * FIELDS * count) + pickled(targets))
            file.flush()
            self.children = list(map(Child, ours[1:], _shared(file.fileno(), count)))
            for child in self.children:
                child.position[STEP], child.position[STATUS] = IDLE, RUNNING
            descriptors = [file.fileno(), *(end.fileno() for end in theirs)]
            launch = f"from {__name__} import _launch; _launch(*{descriptors})"
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-c", launch],
                pass_fds=descriptors,
                cwd=cwd,
                env={**os.environ, "PYTHONPATH": path, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=2,  # an environment that prints must not spoil `--json`
                process_group=0,
            )
        for end in theirs:
            end.close()
        self._lifeline = ours[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill(self) -> None:
        """Safe from any thread. Whoever waits for a child then gets `ChildDied`."""
        with suppress(OSError):
            _hang_up(self._lifeline)

    def close(self) -> None:
        self.kill()
        self._launcher.wait()
        for connection in (self._lifeline, *(child.connection for child in self.children)):
            connection.close()


def start_child(
    target: Target, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Children:
    """One child. It does its own importing, so no library's thread is lost in the fork."""
    return Children(partial(list, [partial(_unpickle_and_run, pickled(target))]), 1, env, cwd)


@contextmanager
def in_child_process[Item](generate: Callable[[], Iterator[Item]]) -> Iterator[Iterator[Item]]:
    """Starts at once, and gives the generator's items. Its errors are raised here."""
    with start_child(partial(_send_each, generate)) as started:
        yield iter(started.children[0].receive, None)


def _send_each(generate: Callable[[], Iterator[Any]], parent: Channel) -> None:
    for item in generate():
        parent.send(item)
    parent.send(None)


def _unpickle_and_run(target: bytes, parent: Channel) -> None:
    pickle.loads(target)(parent)


def _shared(descriptor: int, count: int) -> list[memoryview]:
    numbers = memoryview(mmap.mmap(descriptor, 8 * FIELDS * count)).cast("q")
    return [numbers[FIELDS * index : FIELDS * (index + 1)] for index in range(count)]


def _hang_up(connection: Connection) -> None:
    """Unlike closing, this reaches the other end even if a forked process holds a copy."""
    with socket.socket(fileno=os.dup(connection.fileno())) as copy:
        copy.shutdown(socket.SHUT_RDWR)


def _launch(file: int, *descriptors: int) -> None:
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    connections: list[Connection] = [Connection(descriptor) for descriptor in descriptors]
    lifeline, *ends = connections
    shared = _shared(file, len(ends))
    with os.fdopen(file, "rb") as task:
        task.seek(8 * FIELDS * len(ends))
        targets = pickle.load(task)()
    living, held_ends = {}, []
    for index, target in enumerate(targets):
        watched, held = Pipe(duplex=False)
        held_ends.append(held)
        if not (pid := os.fork()):
            for other in (lifeline, *held_ends, *ends[:index], *ends[index + 1 :]):
                other.close()
            # If the launcher is killed, this pipe closes, and SIGIO ends the child's group.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -_lead_a_group())
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
            _run(target, Channel(ends[index]), shared[index])
        watched.close()
        with suppress(OSError):
            os.setpgid(pid, pid)
        living[pid] = index

    def end_with_the_parent() -> None:
        lifeline.poll(None)
        for pid in list(living):
            _kill_group(pid)

    threading.Thread(target=end_with_the_parent, daemon=True).start()
    while living:
        pid, status = os.wait()
        if pid in living:
            index = living.pop(pid)
            _kill_group(pid)
            shared[index][STATUS] = os.waitstatus_to_exitcode(status)
            with suppress(OSError):
                _hang_up(ends[index])
    os._exit(0)


def _lead_a_group() -> int:
    os.setpgid(0, 0)
    return os.getpid()


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _run(target: Target, parent: Channel, shared: memoryview) -> None:
    global position
    position = shared
    try:
        target(parent)
    except BaseException as error:
        parent.send(explained(error))
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(0)
