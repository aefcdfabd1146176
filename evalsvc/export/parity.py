"""Checks the ONNX model's outputs against a reference that shares none of its arithmetic."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from evalsvc.analysis.states import action_gaps
from evalsvc.export.foreign import module_outputs, onnx_outputs
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.agent import Agent, Described, OnnxGraph, UserFunction, UserModule, Weights
from evalsvc.spec.episode import Flags
from evalsvc.spec.muzero import MuZeroWeights
from evalsvc.spec.ngu import NguNetwork
from evalsvc.spec.results.measurements import Parity, Precision
from evalsvc.spec.signature import (
    Arrays,
    concatenate,
    only_allowed,
    preferences,
    rows_within,
    split,
    stack,
)
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from evalsvc.networks.muzero import MuZeroModule
    from evalsvc.networks.q_network import QNetwork

REFERENCE_BATCH, REFERENCE_BYTES, REFERENCE_THREADS = 16, 1 << 19, 4
"""Float64 convolutions unfold their input, so few states at once keep memory low."""
TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 5e-2, "int8": 0.25}
"""More than rounding can explain, as a share of the largest output or of `SMALLEST_SCALE`."""
SMALLEST_SCALE = 0.01


def reference_outputs(agent: Agent, inputs: Arrays) -> Arrays:
    """`q`, or `policy` and any `value`, in float64, with noisy layers at their means."""
    if isinstance(agent.body, UserFunction):
        raise BadInput(f"{agent.checkpoint.path} is a function, with no outputs to compare.")
    if isinstance(agent.body, UserModule):
        return _compared(module_outputs(agent.body, inputs), inputs)
    if isinstance(agent.body, OnnxGraph):
        return _compared(onnx_outputs(agent.body)(inputs), inputs)
    import torch

    network = _in_float64(agent.body)

    # A batch a thread: beside a busy trainer, torch's own threads mostly wait for each other.
    threads, size = torch.get_num_threads(), min(usable_cores(), REFERENCE_THREADS)
    state_bytes = sum(array[:1].nbytes for array in inputs.values())
    batches = split(inputs, rows_within(REFERENCE_BYTES, state_bytes, REFERENCE_BATCH))
    try:
        with ThreadPoolExecutor(size, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            return _compared(
                concatenate(list(pool.map(partial(_predict, network), batches))), inputs
            )
    finally:
        torch.set_num_threads(threads)


def reference_along(body: Weights | OnnxGraph, states: Iterable[Arrays]) -> Arrays:
    """Along one episode, with the reference carrying a memory of its own."""
    if isinstance(body, OnnxGraph):
        predict, memory = onnx_outputs(body), {}
    else:
        predict = partial(_predict, _in_float64(body))
        memory = {"memory": np.zeros((1, body.network.memory_size))}
    rows = []
    for state in states:
        outputs = predict(inputs := stack([state]) | memory)
        memory = {"memory": outputs["next_memory"]}
        rows.append(_compared(outputs, inputs))
    return concatenate(rows)


def _predict(network: "QNetwork | MuZeroModule", inputs: Arrays) -> Arrays:
    import torch

    tensors = {name: torch.tensor(array) for name, array in inputs.items() if name != "mask"}
    return {name: tensor.numpy() for name, tensor in network.predict(**tensors).items()}


def _compared(outputs: Arrays, inputs: Arrays) -> Arrays:
    if "q" in outputs:
        names = [name for name in ("intrinsic_q", "q") if name in outputs]
        return {name: outputs[name].astype(np.float64) for name in names}
    from scipy.special import softmax

    policy = softmax(np.where(inputs.get("mask", True), outputs["logits"], -np.inf), axis=1)
    others = ("value", "reward", "next_value", "next_policy")
    return {"policy": policy} | {name: outputs[name] for name in others if name in outputs}


def _in_float64(weights: Described) -> "QNetwork | MuZeroModule":
    import torch

    from evalsvc.networks.muzero import MuZeroModule
    from evalsvc.networks.q_network import QNetwork
    from evalsvc.networks.recurrent import NguModule

    if isinstance(weights, MuZeroWeights):
        return MuZeroModule.from_weights(weights).double().requires_grad_(False)
    module = NguModule if isinstance(weights.network, NguNetwork) else QNetwork
    network, head = module.from_weights(weights).double(), weights.network.head
    network.levels = torch.tensor(head.support or head.taus, dtype=torch.float64)
    return network.requires_grad_(False)


def is_rounding(error: float, largest: float, precision: Precision) -> bool:
    return error <= TOLERANCE[precision] * max(largest, SMALLEST_SCALE)


def disagreement(found: Arrays, expected: Arrays, precision: Precision) -> str | None:
    """How far from `expected` they are, in words, if that is more than rounding can explain."""
    for name, wanted in expected.items():
        error, largest = np.abs(found[name] - wanted).max(), np.abs(wanted).max()
        if not is_rounding(error, largest, precision):
            return f"by up to {error:.3g}, where the largest output is {largest:.3g}"
    return None


def check_parity(
    agent: Agent, reference: Arrays, outputs: Arrays, compute_type: str, mask: Flags | None = None
) -> Parity:
    wide = {name: array.astype(np.float64) for name, array in outputs.items()}
    shared = [name for name in reference if name in wide]
    errors = np.hstack([np.abs(wide[name] - reference[name]) for name in shared])
    # By value rather than by index, so that an exact tie is no disagreement.
    worth, played = (only_allowed(preferences(one), mask) for one in (reference, wide))
    chosen = played.argmax(axis=1)
    given_up = worth.max(axis=1) - worth[np.arange(len(worth)), chosen]
    rebuilt = np.abs(wide["value"] + wide["advantage"] - wide["q"]) if "q" in wide else None
    return Parity(
        reference="onnx-reference" if isinstance(agent.body, OnnxGraph) else "torch-float64",
        states=len(worth),
        max_abs_error=errors.max(),
        mean_abs_error=errors.mean(),
        max_abs_q=max(np.abs(reference[name]).max() for name in shared),
        action_agreement=np.mean(given_up == 0),
        max_changed_action_gap=given_up.max() or None,
        median_action_gap=np.median(action_gaps(worth.astype(np.float32))),
        max_rebuild_error=None if rebuilt is None else rebuilt.max(),
        compute_type=compute_type,
    )
