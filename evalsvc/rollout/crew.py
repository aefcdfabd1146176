"""Starts and stops the local worker processes, and carries messages to and from them."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pickle import PicklingError
from typing import Any

import cloudpickle
import psutil

from evalsvc.system.errors import BadInput, EvalsvcError


class WorkerLost(Exception):
    """A worker process died."""


def pickled(message: object) -> bytes:
    """A user's factory is the only part of a message that can fail to pickle."""
    try:
        return bytes(cloudpickle.dumps(message))
    except (TypeError, PicklingError) as error:
        raise BadInput(
            f"The env factory cannot be sent to the worker processes: {error}. "
            'Put it in a module, and name it as "MODULE:FACTORY".'
        ) from None


class Crew:
    """Not `multiprocessing`, which would run the user's script, and its torch, in each worker."""

    def __init__(self, size: int, fed_provider: str | None) -> None:
        pipes = [Pipe() for _ in range(size)]
        self.workers: list[Connection] = [ours for ours, _ in pipes]
        descriptors = [theirs.fileno() for _, theirs in pipes]
        command = [sys.executable, "-P", "-m", "evalsvc.rollout.worker", fed_provider or ""]
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # as NVML counts them
            # glibc then gives back each old model's weights, but keeps a batch's buffers.
            "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(8 << 20),
        }
        self._leader = subprocess.Popen(
            [*command, *map(str, descriptors)],
            pass_fds=descriptors,
            env=os.environ | settings,
            stdin=subprocess.DEVNULL,
            stdout=2,  # an environment that prints must not spoil `--json`
            process_group=0,  # Ctrl-C reaches only the parent, which then stops the crew
        )
        for _, theirs in pipes:
            theirs.close()

    def send(self, worker: Connection, *message: object) -> None:
        with _watching():
            worker.send_bytes(pickled(message))

    def receive(self, worker: Connection) -> Any:
        with _watching():
            reply = worker.recv()
        if isinstance(reply, EvalsvcError):
            raise reply
        return reply

    def stop(self) -> None:
        for worker in self.workers:
            worker.close()
        children = []
        with suppress(psutil.Error):
            children = psutil.Process(self._leader.pid).children()
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        # With its children gone the leader reaps them and ends; before it has any, it is killed.
        if not children:
            self._leader.kill()
        self._leader.wait()


@contextmanager
def _watching() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise WorkerLost from None
