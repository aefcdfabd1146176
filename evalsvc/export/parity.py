"""Checks the ONNX model's outputs against a reference that shares none of its arithmetic."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from evalsvc.analysis.states import action_gaps
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.agent import Agent, OnnxGraph, Weights
from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.measurements import Parity, Precision
from evalsvc.spec.signature import Arrays, rows_within, split

if TYPE_CHECKING:
    from evalsvc.networks.q_network import QNetwork

REFERENCE_BATCH, REFERENCE_BYTES, REFERENCE_THREADS = 16, 1 << 19, 4
"""Float64 convolutions unfold their input, so few states at once keep memory low."""
TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 5e-2, "int8": 0.25}
"""More than rounding can explain, as a share of the largest output or of `SMALLEST_SCALE`."""
SMALLEST_SCALE = 0.01


def reference_q(agent: Agent, inputs: Arrays) -> Doubles:
    """Q [B, A], with noisy layers at their means."""
    if not isinstance(agent.body, Weights):
        from evalsvc.export import foreign

        return foreign.reference_q(agent.body, inputs)
    import torch

    network = _in_float64(agent.body)

    def q_of(batch: Arrays) -> Doubles:
        tensors = {name: torch.tensor(array) for name, array in batch.items() if name != "mask"}
        q = network.step(**tensors)[0] if "memory" in batch else network(tensors["observation"])
        return np.asarray(q.numpy())

    # A batch a thread: beside a busy trainer, torch's own threads mostly wait for each other.
    threads, size = torch.get_num_threads(), min(usable_cores(), REFERENCE_THREADS)
    state_bytes = sum(array[:1].nbytes for array in inputs.values())
    batches = split(inputs, rows_within(REFERENCE_BYTES, state_bytes, REFERENCE_BATCH))
    try:
        with ThreadPoolExecutor(size, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return np.concatenate(list(pool.map(q_of, batches)))
    finally:
        torch.set_num_threads(threads)


def reference_along(weights: Weights, states: Iterable[Arrays]) -> Doubles:
    """Q [T, A] along one episode, with the reference carrying a memory of its own."""
    import torch

    network, rows = _in_float64(weights), []
    memory = torch.zeros(1, weights.network.memory_size)
    for state in states:
        q, memory = network.step(
            memory=memory, **{name: torch.tensor(one)[None] for name, one in state.items()}
        )
        rows.append(q[0].numpy())
    return np.array(rows)


def _in_float64(weights: Weights) -> "QNetwork":
    import torch

    from evalsvc.networks.q_network import QNetwork

    network, head = QNetwork.from_weights(weights).double(), weights.network.head
    network.levels = torch.tensor(head.support or head.taus, dtype=torch.float64)
    return network.requires_grad_(False)


def disagreement(found: Doubles, expected: Doubles, precision: Precision) -> str | None:
    """How far apart they are, in words, if that is more than rounding can explain."""
    error, largest = np.abs(found - expected).max(), np.abs(expected).max()
    if error <= TOLERANCE[precision] * max(largest, SMALLEST_SCALE):
        return None
    return f"by up to {error:.3g}, where the largest output is {largest:.3g}"


def check_parity(agent: Agent, reference: Doubles, outputs: Arrays, compute_type: str) -> Parity:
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
