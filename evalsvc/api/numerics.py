"""A model's numerical error and latency, on states from its own play."""

import hashlib
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.api.subject import Subject
from evalsvc.export.parity import check_parity, reference_q
from evalsvc.export.precision import compute_type
from evalsvc.rollout.players import Players
from evalsvc.spec.agent import UserModule
from evalsvc.spec.episode import Doubles
from evalsvc.spec.files import atomic_path
from evalsvc.spec.run import Parity

LATENCY_STATES = 64


def measure_parity(
    players: Players, subject: Subject, observations: NDArray[Any], reference: Future[Doubles]
) -> Parity:
    outputs = players.infer(subject.job, observations).outputs
    types = compute_type(
        subject.model.precision, subject.engine.device, subject.job.model.read_bytes()
    )
    return check_parity(subject.agent, reference.result(), outputs, types)


def measure_latency_ms(
    players: Players, subject: Subject, observations: NDArray[Any]
) -> tuple[float, float]:
    """The median and the 95th percentile, one state at a time."""
    states = observations[np.arange(LATENCY_STATES) % len(observations)]
    seconds = players.infer(subject.job, states, timed=True).seconds
    median, slow = np.percentile(seconds, [50, 95]) * 1000
    return median, slow


def kept_reference(subject: Subject, observations: NDArray[Any]) -> Doubles:
    """Kept with the episodes, so that a repeated run need not load torch."""
    key = hashlib.sha256(subject.fp32_sha256.encode())
    key.update(observations.data)
    path = subject.folder / f"reference-{key.hexdigest()}.npy"
    # A module can change in ways that its export misses, which is what parity is there to catch.
    if not subject.options.no_cache and not isinstance(subject.agent.body, UserModule):
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path))
    reference = reference_q(subject.agent, observations)
    with suppress(OSError), atomic_path(path, durable=False) as partial, partial.open("wb") as file:
        np.save(file, reference)
    return reference
