"""ONNX Runtime sessions in which a state's outputs never depend on its batch."""

import base64
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from evalsvc.runtime.cuda import INSTALL, CudaBuffer, cuda
from evalsvc.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER
from evalsvc.spec.signature import (
    BATCH_BYTES,
    GRAPH_KEY,
    MAIN_GRAPH,
    Arrays,
    Port,
    batch_length,
    concatenate,
    rows_within,
    split,
    take,
)
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

CPU_BATCH, TRIAL_STATES = 256, 11
FIXED_BATCH = 64
"""cuDNN and cuBLAS choose kernels by shape, so every batch is padded to this, on every machine."""
DTYPES = {"tensor(uint8)": "uint8", "tensor(float)": "float32", "tensor(int64)": "int64"}


class Session:
    """Takes any number of states, `rows` at a time."""

    def __init__(self, runner: ort.InferenceSession, most_rows: int) -> None:
        self._runner, self._names = runner, [output.name for output in runner.get_outputs()]
        self.inputs = _ports(runner.get_inputs())
        self.rows = rows_within(BATCH_BYTES, _row_bytes(self.inputs), most_rows)

    def run(self, inputs: Arrays) -> Arrays:
        if batch_length(inputs) > self.rows:
            return concatenate([self._run(part) for part in split(inputs, self.rows)])
        return self._run(inputs)

    def close(self) -> None:
        """Give back its memory on the GPU."""

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            return dict(zip(self._names, self._runner.run(self._names, inputs), strict=True))
        except Exception as error:
            raise _failure(CPU_PROVIDER, error) from None


class BoundSession(Session):
    """One batch shape in buffers that never move, as a captured CUDA graph needs.

    Fill the first rows of `staged`, call `execute`, and read as many rows of `results`.
    """

    def __init__(self, graph: bytes, provider: str, tf32: bool, most_rows: int) -> None:
        super().__init__(_load(graph, provider, tf32), most_rows)
        self.outputs, self._provider = _ports(self._runner.get_outputs()), provider
        self.rows = rows_within(BATCH_BYTES, _row_bytes(self.inputs | self.outputs), most_rows)
        self._binding, self._options = self._runner.io_binding(), ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.staged, self._uploads = self._bind(self.inputs, self._binding.bind_input)
        self.results, self._downloads = self._bind(self.outputs, self._binding.bind_output)

    def execute(self, rows: int) -> None:
        for buffer in self._uploads:
            buffer.upload(rows)
        try:
            self._runner.run_with_iobinding(self._binding, self._options)
        except Exception as error:
            raise _failure(self._provider, error) from None
        for buffer in self._downloads:
            buffer.download(rows)
        if self._downloads:
            cuda().call("cudaStreamSynchronize", cuda().stream)

    def close(self) -> None:
        del self._binding, self._runner
        for buffer in (*self._uploads, *self._downloads):
            buffer.free()

    def _run(self, inputs: Arrays) -> Arrays:
        rows = batch_length(inputs)
        for name, staged in self.staged.items():
            staged[:rows] = inputs[name]
        self.execute(rows)
        return {name: result[:rows].copy() for name, result in self.results.items()}

    def _bind(self, ports: dict[str, Port], bind: Any) -> tuple[Arrays, list[CudaBuffer]]:
        arrays, buffers = {}, []
        for name, port in ports.items():
            if self._provider == CUDA_PROVIDER:
                buffers.append(CudaBuffer(port, self.rows))
                array, device, address = buffers[-1].array, "cuda", buffers[-1].address
            else:
                array = port.zeros(self.rows)
                device, address = "cpu", array.ctypes.data
            bind(name, device, 0, array.dtype.type, array.shape, address)
            arrays[name] = array
        return arrays, buffers


def open_session(
    model: Path,
    provider: str,
    graph: str = MAIN_GRAPH,
    *,
    fixed_batch: bool = False,
    tf32: bool = False,
) -> Session:
    """Batches are used only where they give the same bits as single states."""
    serialized = model.read_bytes()
    if graph != MAIN_GRAPH:
        metadata = _load(serialized, CPU_PROVIDER).get_modelmeta().custom_metadata_map
        serialized = base64.b64decode(metadata[GRAPH_KEY + graph])

    def opened(most_rows: int) -> Session:
        if fixed_batch:
            return BoundSession(serialized, provider, tf32, most_rows)
        return Session(_load(serialized, provider), most_rows)

    session = opened(FIXED_BATCH if fixed_batch else CPU_BATCH)
    trial = _trial_inputs(session)
    with suppress(EvalsvcError):  # a graph for one state at a time; any other fault recurs below
        if _ignores_batch(session, trial, FIXED_BATCH if fixed_batch else TRIAL_STATES):
            return session
    session.close()
    single = opened(1)
    single.run(take(trial, slice(1)))
    return single


def cpu_session(graph: bytes, most_rows: int) -> Session:
    """For training, where a state's outputs may depend on its batch."""
    return Session(_load(graph, CPU_PROVIDER), most_rows)


def optimised_graph(model: Path, provider: str, tf32: bool) -> bytes:
    """The main graph as the provider runs it."""
    with tempfile.TemporaryDirectory() as folder:
        _load(model.read_bytes(), provider, tf32, save_to=(path := Path(folder, "optimised.onnx")))
        return path.read_bytes()


def _load(
    graph: bytes, provider: str, tf32: bool = False, save_to: Path | None = None
) -> ort.InferenceSession:
    options, settings = ort.SessionOptions(), {}
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.use_deterministic_compute = True
    options.optimized_model_filepath = str(save_to or "")
    if provider == CUDA_PROVIDER:
        # Otherwise an int8 graph is given int32 biases, for which CUDA has no kernel.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        settings = {
            # Capture also refuses a graph that would compute anything but shapes on the CPU.
            "enable_cuda_graph": "1",
            "user_compute_stream": str(cuda().stream.value),
            "use_tf32": str(int(tf32)),
            "cudnn_conv_algo_search": "HEURISTIC",
            "arena_extend_strategy": "kSameAsRequested",
        }
    try:
        # From bytes, so that no graph can pull in another file as external data.
        runner = ort.InferenceSession(graph, options, [(provider, settings)], enable_fallback=0)
    except Exception as error:
        raise _failure(provider, error) from None
    if runner.get_providers()[0] != provider:
        raise MachineError(f"CUDA's libraries did not load. {INSTALL}, or use --device cpu.")
    return runner


def _failure(provider: str, cause: Exception) -> EvalsvcError:
    if provider != CUDA_PROVIDER:
        return BadInput(f"ONNX Runtime cannot run this model: {cause}. Export it again.")
    remedy = f"{INSTALL}, or use" if "cannot open shared object" in str(cause) else "Use"
    return MachineError(
        f"CUDA failed on this model: {str(cause).strip()}. {remedy} --device cpu; "
        "finished episodes are kept."
    )


def _ports(described: list[Any]) -> dict[str, Port]:
    return {port.name: Port(tuple(port.shape[1:]), DTYPES[port.type]) for port in described}


def _row_bytes(ports: dict[str, Port]) -> int:
    return sum(port.size_bytes for port in ports.values())


def _trial_inputs(session: Session) -> Arrays:
    generator = np.random.default_rng(0)
    inputs = {name: port.zeros(TRIAL_STATES) for name, port in session.inputs.items()}
    for array in inputs.values():
        if array.dtype == np.uint8:
            array[:] = generator.integers(0, 256, array.shape, np.uint8)
        elif array.dtype == np.float32:
            array[:] = generator.standard_normal(array.shape)
        else:  # an index, of which there may be only two
            array[:] = generator.integers(0, 2, array.shape)
    return inputs


def _ignores_batch(session: Session, trial: Arrays, largest: int) -> bool:
    alone = concatenate([session.run(state) for state in split(trial, 1)])
    for places in (np.arange(3), np.arange(min(largest, session.rows))):
        rows = (places + 1) % TRIAL_STATES
        together = session.run(take(trial, rows))
        if not all(np.array_equal(alone[name][rows], together[name]) for name in alone):
            return False
    return True
