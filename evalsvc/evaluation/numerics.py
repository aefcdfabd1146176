"""A model's numerical error and latency, on states from its own play."""

import hashlib
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.evaluation.play import infer, sample_states
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.export.parity import check_parity, reference_q
from evalsvc.export.precision import compute_type
from evalsvc.spec.agent import Agent, UserModule
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.measurements import Parity
from evalsvc.spec.results.run import Run
from evalsvc.system.files import atomic_path

LATENCY_STATES = 64


def measure_parity(
    prepared: PreparedAgent, observations: NDArray[Any], reference: Future[Doubles]
) -> Parity:
    outputs = prepared.pool.infer(prepared.rollout, observations).outputs
    types = compute_type(
        prepared.model.precision, prepared.engine.device, prepared.rollout.model.read_bytes()
    )
    return check_parity(prepared.agent, reference.result(), outputs, types)


def parity_against(prepared: PreparedAgent, run: Run, reference: Agent) -> Parity:
    """Against another checkpoint's weights, on states from the run's episodes."""
    states = sample_states(prepared, [episode.seed for episode in run.episodes]).observations
    outputs = infer(prepared, states)
    return check_parity(reference, reference_q(reference, states), outputs, run.parity.compute_type)


def measure_latency_ms(prepared: PreparedAgent, observations: NDArray[Any]) -> tuple[float, float]:
    """The median and the 95th percentile, one state at a time."""
    states = observations[np.arange(LATENCY_STATES) % len(observations)]
    seconds = prepared.pool.infer(prepared.rollout, states, timed=True).seconds
    median, slow = np.percentile(seconds, [50, 95]) * 1000
    return median, slow


def kept_reference(prepared: PreparedAgent, observations: NDArray[Any]) -> Doubles:
    """Kept with the episodes, so that a repeated run need not load torch."""
    key = hashlib.sha256(prepared.fp32_sha256.encode())
    key.update(observations.data)
    path = prepared.folder / f"reference-{key.hexdigest()}.npy"
    # A module can change in ways that its export misses, which is what parity is there to catch.
    if not prepared.options.no_cache and not isinstance(prepared.agent.body, UserModule):
        with suppress(OSError, ValueError, EOFError):
            return np.asarray(np.load(path))
    reference = reference_q(prepared.agent, observations)
    with suppress(OSError), atomic_path(path, durable=False) as partial, partial.open("wb") as file:
        np.save(file, reference)
    return reference
