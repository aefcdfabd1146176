"""A Dask cluster: reaching it, checking its libraries, and explaining its failures."""

# Dask annotates only part of its client.
# mypy: disable-error-code="no-untyped-call"

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalsvc.runtime.hardware import library_versions
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

try:
    from distributed import Client, as_completed
except ModuleNotFoundError:
    raise MachineError(
        '--cluster is an extra. Install it from the project\'s folder: pip install ".[cluster]"'
    ) from None

CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 300
log = logging.getLogger("evalsvc")


class Cluster:
    def __init__(self, address: str) -> None:
        self.address, self.client = address, _connect(address)
        try:
            self._check_libraries()
        except MachineError:
            self.close()
            raise

    def close(self) -> None:
        self.client.close()

    def threads(self) -> dict[str, int]:
        """By each worker's address. With no worker, it waits for one."""
        with self.explaining():
            if not self.client.nthreads():
                self._wait_for_a_worker()
            return dict(self.client.nthreads())

    def ask_each(self, function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
        """Each worker's answer, or its `EvalsvcError`. One that is lost is left out."""
        with self.explaining():
            answers = self.client.run(function, *arguments, on_error="return")
            for answer in answers.values():
                if isinstance(answer, Exception) and not isinstance(answer, EvalsvcError | OSError):
                    raise answer
        return {worker: one for worker, one in answers.items() if not isinstance(one, OSError)}

    def run_anywhere[Key](self, jobs: Mapping[Key, Callable[[], Any]]) -> Iterator[tuple[Key, Any]]:
        """Each job's result as it finishes. The job of a lost worker runs again on another."""
        with self.explaining():
            keys = {self.client.submit(job, pure=False): key for key, job in jobs.items()}
            for future in as_completed(list(keys), loop=self.client.loop):
                yield keys.pop(future), future.result()
                future.release()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except EvalsvcError:
            raise
        except Exception as error:
            lost = self.client.status != "running" or isinstance(error, OSError)
            cause = "is out of reach" if lost else f"failed ({type(error).__name__}: {error})"
            raise MachineError(
                f"The cluster at {self.address} {cause}. Check that its scheduler and workers "
                "are up and have evalsvc installed, then run again; finished episodes are kept."
            ) from None

    def _wait_for_a_worker(self) -> None:
        log.warning("The cluster at %s has no worker; waiting for one.", self.address)
        try:
            # A task, because an adaptive cluster starts workers only when one is waiting.
            self.client.submit(int, pure=False).result(FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise MachineError(
                f"No worker joined {self.address} in {FIRST_WORKER_SECONDS} s. "
                f"Start one with: dask worker {self.address}"
            ) from None

    def _check_libraries(self) -> None:
        self.threads()
        for worker, theirs in self.ask_each(library_versions).items():
            if differences := version_differences(theirs, library_versions()):
                raise MachineError(
                    f"Worker {worker} has {differences} here, which could change episodes. "
                    "Install the same versions on both, from constraints.txt or the image."
                )


def version_differences(theirs: dict[str, str], ours: dict[str, str]) -> str:
    # A laptop has ONNX Runtime's plain build, and the cluster its GPU one.
    theirs, ours = (
        {name.removesuffix("-gpu"): one[name] for name in one} for one in (theirs, ours)
    )
    return ", ".join(
        f"{name} {theirs.get(name, 'missing')} against {ours.get(name, 'missing')}"
        for name in sorted(ours | theirs)
        if ours.get(name) != theirs.get(name)
    )


def _connect(address: str) -> Client:
    where = {"address": address}
    if address.endswith(".json"):
        if not Path(address).is_file():
            raise BadInput(f"There is no scheduler file {address}. Check the path.")
        where = {"scheduler_file": address}
    try:
        if not address.strip():  # Dask would start a cluster of its own
            raise ValueError("it is empty")
        return Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError, KeyError) as error:
        raise BadInput(
            f"--cluster {address!r} is not a scheduler's address: {error}. "
            "Write tcp://HOST:8786, or the path of a scheduler file."
        ) from None
    except OSError:
        raise MachineError(
            f"No Dask scheduler answered at {address} in {CONNECT_SECONDS} s. Check the address, "
            "or start one with: dask scheduler"
        ) from None
