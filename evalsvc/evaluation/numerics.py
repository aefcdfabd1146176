"""A model's numerical error and latency, on states from its own play."""

import hashlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from evalsvc.evaluation.play import episodes, infer, sample_states
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.export.parity import check_parity, disagreement, reference_along, reference_outputs
from evalsvc.export.precision import compute_type
from evalsvc.rollout.replay import Replay
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.agent import Agent, OnnxGraph, UserFunction, UserModule, Weights
from evalsvc.spec.episode import Episode
from evalsvc.spec.results.measurements import Parity
from evalsvc.spec.results.run import Run
from evalsvc.spec.signature import Arrays, batch_length, concatenate, take
from evalsvc.system.errors import BadInput, MachineError
from evalsvc.system.files import read_cached, write_cached

LATENCY_STATES = 64
FOLLOWED_STEPS = 2000
"""Of an episode along which a recurrent reference carries its own memory."""


def measure_parity(prepared: PreparedAgent, states: Arrays, reference: Arrays, seed: int) -> Parity:
    """Raises an error where the model is further from the reference than rounding explains."""
    if isinstance(prepared.agent.body, UserFunction):
        return Parity.of_no_model()
    outputs, body, mask = infer(prepared, states), prepared.agent.body, states.get("mask")
    _refuse_disagreement(prepared, states, outputs, reference)
    if isinstance(body, Weights | OnnxGraph) and prepared.model.recurrent:
        [episode] = episodes(prepared, [seed])
        along = reference_along(body, islice(_replayed(prepared, episode), FOLLOWED_STEPS))
        played = take(_recorded(episode), slice(batch_length(along)))
        played = {name: array for name, array in played.items() if name in outputs}
        outputs, reference = concatenate([played, outputs]), concatenate([along, reference])
        if mask is not None and episode.mask is not None:
            mask = np.concatenate([episode.mask[: batch_length(along)], mask])
    types = compute_type(
        prepared.model.precision,
        prepared.rollout.model.read_bytes(),
        lambda: prepared.pool.call("optimised", prepared.rollout),
    )
    return check_parity(prepared.agent, reference, outputs, types, mask)


def check_export(prepared: PreparedAgent, seeds: Sequence[int]) -> None:
    """For a model that is used with no run of it recorded."""
    states = sample_states(prepared, seeds).inputs
    measure_parity(prepared, states, kept_reference(prepared, states), seeds[0])


def parity_against(prepared: PreparedAgent, run: Run, reference: Agent) -> Parity:
    """Against another checkpoint's weights, on states from the run's episodes."""
    states = sample_states(prepared, [episode.seed for episode in run.episodes]).inputs
    outputs, expected = infer(prepared, states), reference_outputs(reference, states)
    if ("q" in outputs) != ("q" in expected):
        raise BadInput(
            f"Of {prepared.name} and {reference.checkpoint.path}, one gives Q and the other a "
            "policy, so neither is the other's reference. Compare their scores instead."
        )
    return check_parity(reference, expected, outputs, run.parity.compute_type, states.get("mask"))


def measure_latency_ms(prepared: PreparedAgent, states: Arrays, seed: int) -> tuple[float, float]:
    """The median and the 95th percentile, one state at a time."""
    if isinstance(prepared.agent.body, UserFunction):
        seconds = prepared.pool.call("latencies_in_play", prepared.rollout, seed, LATENCY_STATES)
    else:
        some = take(states, slice(LATENCY_STATES))
        repeats = -(-LATENCY_STATES // batch_length(some))
        seconds = prepared.pool.call("latencies", prepared.rollout, some, repeats)
    median, slow = np.percentile(seconds, [50, 95]) * 1000
    return median, slow


def kept_reference(prepared: PreparedAgent, states: Arrays) -> Arrays:
    """Kept with the episodes, so that a repeated run need not load torch."""
    if isinstance(prepared.agent.body, UserFunction):
        return {}
    key = hashlib.sha256(prepared.exact.serialized)
    for array in states.values():
        key.update(array.data)
    path = prepared.folder / f"references-{key.hexdigest()}"
    # A module can change in ways that its export misses, which is what parity is there to catch.
    reuse = not prepared.options.no_cache and not isinstance(prepared.agent.body, UserModule)
    if reuse and (kept := read_cached(path)):
        return dict(sorted(load(kept).items()))
    reference = reference_outputs(prepared.agent, states)
    write_cached(path, save({name: np.ascontiguousarray(one) for name, one in reference.items()}))
    return reference


def _refuse_disagreement(
    prepared: PreparedAgent, states: Arrays, outputs: Arrays, reference: Arrays
) -> None:
    """What a lower precision loses is measured, not refused. So the export is judged before the
    lowering, and the GPU by the CPU's outputs for the same model."""
    pool, precision = prepared.pool, prepared.model.precision
    exact_sha256 = prepared.exact.info("fp32").sha256
    lowered = exact_sha256 != prepared.model.sha256
    on_cpu, by_cpu = replace(prepared.rollout, provider=CPU_PROVIDER), outputs
    on_gpu = prepared.engine.device == "cuda"
    if on_gpu and (lowered or disagreement(outputs, reference, precision)):
        by_cpu = pool.infer(on_cpu, states)
        if how := disagreement(outputs, {name: by_cpu[name] for name in reference}, precision):
            raise MachineError(
                f"CUDA's outputs differ from the CPU's {how}, so no score was stored. "
                "Check the GPU and its libraries, or use --device cpu."
            )
    if lowered:
        with tempfile.TemporaryDirectory() as folder:
            exact = Path(folder, f"{exact_sha256}.onnx")
            exact.write_bytes(prepared.exact.serialized)
            by_cpu, precision = pool.infer(replace(on_cpu, model=exact), states), "fp32"
    if how := disagreement(by_cpu, reference, precision):
        raise BadInput(
            f"The ONNX export of {prepared.name} differs from the network itself {how}, so no "
            "score was stored. A module must compute Q from its input by tensor operations alone: "
            "tracing cannot follow an `if` on a value, NumPy, random draws or stored state."
        )


def _recorded(episode: Episode) -> Arrays:
    """As the model gave them."""
    value = episode.value[:, None]
    if episode.q is None:
        return {"policy": episode.preferences, "value": value}
    intrinsic = {} if episode.intrinsic_q is None else {"intrinsic_q": episode.intrinsic_q}
    return {"q": episode.q, "value": value, "advantage": episode.q - value, **intrinsic}


def _replayed(prepared: PreparedAgent, episode: Episode) -> Iterator[Arrays]:
    """The inputs at each step, but for the memory."""
    from evalsvc.envs.make import make_game  # loads OpenCV, which most runs never need here

    game, ports = (
        make_game(prepared.protocol, prepared.rollout.env_factory),
        prepared.rollout.signature.inputs,
    )
    previous = {
        name: np.append(0, values).astype(ports[name].dtype).reshape(-1, *ports[name].shape)
        for name, values in (
            ("previous_action", episode.actions),
            ("previous_reward", episode.rewards),
            ("previous_intrinsic_reward", episode.intrinsic_reward),
        )
        if name in ports and values is not None
    }
    for step in Replay(game, episode.seed, episode.actions):
        mask = game.mask() if prepared.protocol.action_mask else None
        yield game.inputs | take(previous, step) | ({} if mask is None else {"mask": mask})
