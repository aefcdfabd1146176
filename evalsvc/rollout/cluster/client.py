"""The workers of a Dask cluster: reaching them, checking their libraries and calling on them."""

# Dask annotates only part of its client.
# mypy: disable-error-code="no-untyped-call"

import logging
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from evalsvc.rollout.crew import pickled
from evalsvc.runtime.hardware import library_versions
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

try:
    from distributed import Client, Future, KilledWorker, as_completed, fire_and_forget
except ModuleNotFoundError:
    raise MachineError(
        '--cluster is an extra. Install it from the project\'s folder: pip install ".[cluster]"'
    ) from None

from evalsvc.rollout.cluster.worker import (
    TURN_SECONDS,
    ModelMissing,
    Station,
    dismiss,
    has_model,
    keep_model,
    visit,
)

CONNECT_SECONDS = 10
FIRST_WORKER_SECONDS = 300
LOST = object()

Question = Callable[[Station], Any]
Calls = dict[str, Future[Any]]
Key = TypeVar("Key")
log = logging.getLogger("evalsvc")


class Fleet:
    """Workers are known by their addresses. One that is lost is left out of any answer."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._client = _connect(address)
        self._name = f"evalsvc-{uuid.uuid4().hex}"
        self._answered = threading.Event()
        self._checked: set[str] = set()
        self._held: set[tuple[str, str]] = set()

    def threads(self) -> dict[str, int]:
        """Of each worker that is there now."""
        with self.explaining():
            threads: dict[str, int] = self._client.nthreads()
        return threads

    def wait_for_a_worker(self) -> None:
        if self.threads():
            return
        log.warning("The cluster at %s has no worker yet; waiting for one.", self.address)
        try:
            # A task, because an adaptive cluster starts workers only when one is waiting.
            self._client.submit(int, pure=False).result(FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise MachineError(
                f"No worker joined {self.address} in {FIRST_WORKER_SECONDS} s. "
                f"Start one with: dask worker {self.address}"
            ) from None

    def check_libraries(self, workers: Collection[str]) -> None:
        ours = _by_library(library_versions())
        for worker, found in self._run(set(workers) - self._checked, library_versions).items():
            theirs = _by_library(found)
            if differences := [
                f"{name} {theirs.get(name, 'missing')} against {ours.get(name, 'missing')} here"
                for name in sorted(ours | theirs)
                if ours.get(name) != theirs.get(name)
            ]:
                raise MachineError(
                    f"Worker {worker} has {', '.join(differences)}, which could change episodes. "
                    "Install the same versions on both, from constraints.txt or the image."
                )
            self._checked.add(worker)

    def ask(self, workers: Collection[str], model: Path, question: Question) -> dict[str, Any]:
        self._send_model(model, workers)
        calls = {worker: self.call(worker, model, question) for worker in workers}
        answers: dict[str, Any] = {}
        while calls:
            answers |= self.answers(calls)
        return {worker: answer for worker, answer in answers.items() if answer is not LOST}

    def call(self, worker: str, model: Path, question: Question) -> Future[Any]:
        self._send_model(model, [worker])
        future = self._submit(worker, question)
        future.add_done_callback(lambda _: self._answered.set())
        return future

    def answers(self, calls: Calls) -> dict[str, Any]:
        """Wait a little, then take out of `calls` those that are answered, or are `LOST`."""
        if not any(future.done() for future in calls.values()):
            self._answered.wait(2 * TURN_SECONDS)
        self._answered.clear()
        present, answers = self.threads(), {}
        for worker, future in list(calls.items()):
            if worker in present and not future.done():
                continue
            answers[worker] = self._result(worker, future) if worker in present else LOST
            calls.pop(worker).release()
            if answers[worker] is LOST:  # and another process may take its address
                self._checked.discard(worker)
                self._held = {held for held in self._held if held[0] != worker}
        return answers

    def run_anywhere(self, jobs: Mapping[Key, Callable[[], Any]]) -> Iterator[tuple[Key, Any]]:
        """Each job's result as it finishes. The job of a lost worker runs again on another."""
        with self.explaining():
            keys = {self._client.submit(job, pure=False): key for key, job in jobs.items()}
            for future in as_completed(list(keys), loop=self._client.loop):
                yield keys.pop(future), future.result()
                future.release()

    def warm_up(self, workers: Collection[str]) -> None:
        fire_and_forget([self._submit(worker, bool) for worker in workers])

    def dismiss(self) -> None:
        """Stop this client's processes on every worker. A later call starts new ones."""
        name, self._name = self._name, f"evalsvc-{uuid.uuid4().hex}"
        if self._client.status == "running":
            with suppress(OSError):
                self._client.run(dismiss, name, on_error="return")

    def close(self) -> None:
        self.dismiss()
        self._client.close()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except EvalsvcError:
            raise
        except Exception as error:
            lost = self._client.status != "running" or isinstance(error, OSError)
            cause = "is out of reach" if lost else f"failed ({type(error).__name__}: {error})"
            raise MachineError(
                f"The cluster at {self.address} {cause}. Check that its scheduler and workers "
                "are up and have evalsvc installed, then run again; finished episodes are kept."
            ) from None

    def _submit(self, worker: str, question: Question) -> Future[Any]:
        # Pickled here, so that a factory's fault is not taken for the cluster's.
        task, key = partial(visit, self._name, pickled(question)), f"evalsvc-{uuid.uuid4().hex}"
        with self.explaining():
            future: Future[Any] = self._client.submit(task, key=key, workers=[worker])
        return future

    def _result(self, worker: str, future: Future[Any]) -> Any:
        with self.explaining():
            while True:
                try:
                    return future.result(2 * TURN_SECONDS)
                except (KilledWorker, ModelMissing):
                    return LOST
                except TimeoutError:
                    # A result dies with its worker, and Dask would wait for that worker for ever.
                    if worker not in self.threads():
                        return LOST

    def _send_model(self, model: Path, workers: Collection[str]) -> None:
        """In one upload, to those that do not have it from this or an earlier command."""
        unknown = [worker for worker in workers if (worker, model.name) not in self._held]
        answers = self._run(unknown, has_model, model.name)
        if lacking := [worker for worker, has in answers.items() if not has]:
            self._run(lacking, keep_model, model.name, model.read_bytes())
        self._held.update((worker, model.name) for worker in answers)

    def _run(self, workers: Collection[str], function: Callable[..., Any], *args: Any) -> Any:
        if not workers:
            return {}
        with self.explaining():
            answers = self._client.run(function, *args, workers=list(workers), on_error="return")
        for worker, answer in list(answers.items()):
            if isinstance(answer, Exception):
                if worker in self.threads():
                    raise MachineError(
                        f"Worker {worker} failed with {type(answer).__name__}: {answer}. Check "
                        "that it has evalsvc installed, and room in its --local-directory."
                    )
                del answers[worker]
        return answers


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


def _by_library(versions: dict[str, str]) -> dict[str, str]:
    # A laptop has ONNX Runtime's plain build, and the cluster its GPU one.
    return {name.removesuffix("-gpu"): version for name, version in versions.items()}
