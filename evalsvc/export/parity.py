"""Checks the ONNX model's outputs against a reference that shares none of its arithmetic."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.states import action_gaps
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.agent import Agent, OnnxGraph, Weights
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.measurements import Parity

REFERENCE_BATCH, REFERENCE_THREADS = 16, 4
"""Float64 convolutions unfold their input, so few states at once keep memory low."""


def reference_q(agent: Agent, observations: NDArray[Any]) -> Doubles:
    """Q [B, A], with noisy layers at their means."""
    if not isinstance(agent.body, Weights):
        from evalsvc.export import foreign

        return foreign.reference_q(agent.body, observations)
    import torch

    from evalsvc.networks.q_network import QNetwork

    network = QNetwork.from_weights(agent.body).double().requires_grad_(False)
    head = agent.body.network.head
    network.levels = torch.tensor(head.support or head.taus, dtype=torch.float64)
    # A batch a thread: beside a busy trainer, torch's own threads mostly wait for each other.
    threads = torch.get_num_threads()
    try:
        size = min(usable_cores(), REFERENCE_THREADS)
        with ThreadPoolExecutor(size, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            batches = torch.split(torch.tensor(observations), REFERENCE_BATCH)
            return torch.cat(list(pool.map(network, batches))).numpy()
    finally:
        torch.set_num_threads(threads)


def check_parity(
    agent: Agent, reference: Doubles, outputs: dict[str, NDArray[Any]], compute_type: str
) -> Parity:
    q, value, advantage = (outputs[name].astype(np.float64) for name in ("q", "value", "advantage"))
    errors = np.abs(q - reference)
    # By value rather than by index, so that an exact tie is no disagreement.
    given_up = reference.max(axis=1) - reference[np.arange(len(q)), q.argmax(axis=1)]
    return Parity(
        reference="onnx-reference" if isinstance(agent.body, OnnxGraph) else "torch-float64",
        states=len(q),
        max_abs_error=errors.max(),
        mean_abs_error=errors.mean(),
        max_abs_q=np.abs(reference).max(),
        action_agreement=np.mean(given_up == 0),
        max_changed_action_gap=given_up.max() or None,
        median_action_gap=np.median(action_gaps(reference.astype(np.float32))),
        max_rebuild_error=np.abs(value + advantage - q).max(),
        compute_type=compute_type,
    )
