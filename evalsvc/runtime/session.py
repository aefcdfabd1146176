"""ONNX Runtime sessions in which a state's outputs never depend on its batch."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.system.errors import BadInput, MachineError

Arrays = dict[str, NDArray[Any]]
"""Inputs or outputs by name, each with the batch first."""
CUDA_BATCH = 64
"""cuDNN and cuBLAS choose kernels by shape, so every batch is padded to this, on every machine."""
CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC", "enable_cuda_graph": "1"}
DTYPES = {"tensor(uint8)": np.uint8, "tensor(float)": np.float32, "tensor(int64)": np.int64}


class Session(Protocol):
    def run(self, inputs: Arrays) -> Arrays: ...


def open_session(model: Path, provider: str, *, fixed_batch: bool = False) -> Session:
    """Batches are used only where they give the same bits as single states."""
    runner = _load(model, provider)
    inputs = _trial_inputs(runner)
    try:
        batched: Session = BoundSession(runner, CUDA_BATCH) if fixed_batch else PlainSession(runner)
        if _ignores_batch(batched, inputs):
            return batched
    except Exception:  # a graph written for one state at a time; any other fault recurs below
        pass
    single = BoundSession(_load(model, provider), 1) if fixed_batch else PlainSession(runner, 1)
    try:
        single.run(inputs)
    except Exception as error:
        raise _failure(provider, error) from None
    return single


class PlainSession:
    def __init__(self, runner: ort.InferenceSession, max_batch: int = 256) -> None:
        self._runner, self._max_batch = runner, max_batch
        self._names = [output.name for output in runner.get_outputs()]

    def run(self, inputs: Arrays) -> Arrays:
        if len(inputs["observation"]) > self._max_batch:
            return concatenate([self.run(part) for part in split(inputs, self._max_batch)])
        return dict(zip(self._names, self._runner.run(self._names, inputs), strict=True))


class BoundSession:
    """One batch shape in buffers that never move, as a captured CUDA graph needs."""

    def __init__(self, runner: ort.InferenceSession, batch: int) -> None:
        self._runner, self._batch = runner, batch
        device = "cuda" if runner.get_providers()[0] == CUDA_PROVIDER else "cpu"
        self._binding = runner.io_binding()
        self._staged = {port.name: _blank(port, batch) for port in runner.get_inputs()}
        self._inputs, self._outputs = {}, {}
        for name, array in self._staged.items():
            self._inputs[name] = ort.OrtValue.ortvalue_from_numpy(array.copy(), device, 0)
            self._binding.bind_ortvalue_input(name, self._inputs[name])
        for port in runner.get_outputs():
            buffer = ort.OrtValue.ortvalue_from_numpy(_blank(port, batch), device, 0)
            self._outputs[port.name] = buffer
            self._binding.bind_ortvalue_output(port.name, buffer)

    def run(self, inputs: Arrays) -> Arrays:
        count = len(inputs["observation"])
        if count > self._batch:
            return concatenate([self.run(part) for part in split(inputs, self._batch)])
        for name, staged in self._staged.items():
            staged[:count] = inputs[name]
            self._inputs[name].update_inplace(staged)
        self._runner.run_with_iobinding(self._binding)
        return {name: buffer.numpy()[:count].copy() for name, buffer in self._outputs.items()}


def without_noise(observations: NDArray[Any], noise_size: int) -> Arrays:
    """The inputs at which noisy layers use their mean weights."""
    inputs = {"observation": np.ascontiguousarray(observations)}
    if noise_size:
        inputs["noise"] = np.zeros((len(observations), noise_size), np.float32)
    return inputs


def split(arrays: Arrays, size: int) -> list[Arrays]:
    starts = range(0, len(arrays["observation"]), size)
    return [{name: array[at : at + size] for name, array in arrays.items()} for at in starts]


def concatenate(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _load(model: Path, provider: str) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.use_deterministic_compute = True
    cuda = provider == CUDA_PROVIDER
    try:
        if cuda:
            ort.preload_dlls()
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        providers = [(provider, CUDA_OPTIONS if cuda else {})]
        # From bytes, so that no graph can pull in another file as external data.
        runner = ort.InferenceSession(model.read_bytes(), options, providers, enable_fallback=0)
    except Exception as error:
        raise _failure(provider, error) from None
    if runner.get_providers()[0] != provider:
        raise _failure(provider, "its libraries did not load")
    return runner


def _failure(provider: str, cause: object) -> Exception:
    if provider == CUDA_PROVIDER:
        return MachineError(
            f"CUDA cannot run this model: {cause}. Install the CUDA libraries from the project's "
            'folder with pip install ".[cuda]", or use --device cpu.'
        )
    return BadInput(f"ONNX Runtime cannot run this model: {cause}. Export it again.")


def _blank(port: Any, batch: int) -> NDArray[Any]:
    return np.zeros((batch, *port.shape[1:]), DTYPES[port.type])


def _trial_inputs(runner: ort.InferenceSession) -> Arrays:
    generator = np.random.default_rng(0)
    inputs = {port.name: _blank(port, 11) for port in runner.get_inputs()}
    for array in inputs.values():
        if array.dtype == np.uint8:
            array[:] = generator.integers(0, 256, array.shape, np.uint8)
        elif array.dtype == np.float32:
            array[:] = generator.standard_normal(array.shape)
    return inputs


def _ignores_batch(session: Session, inputs: Arrays) -> bool:
    alone, *batched = (
        concatenate([session.run(part) for part in split(inputs, size)]) for size in (1, 3, 11)
    )
    return all(np.array_equal(alone[name], outputs[name]) for outputs in batched for name in alone)
