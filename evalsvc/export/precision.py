"""Real fp16 and static int8 versions of an exported model, and what a provider makes of them."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from evalsvc.export.builder import Builder
from evalsvc.export.proto import TensorProto
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.muzero import DYNAMICS_GRAPH
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.signature import Arrays, batch_length, split
from evalsvc.system.errors import BadInput

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

WEIGHTED = ("Conv", "Gemm", "MatMul")
ACTIVATIONS = ("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Gelu", "Erf", "Tanh", "Sigmoid")
CALIBRATION_BATCH = 32
FLOATS = {
    TensorProto.FLOAT: "float32",
    TensorProto.FLOAT16: "float16",
    TensorProto.DOUBLE: "float64",
}


def lower_precision(onnx: bytes, precision: Precision, calibration: Callable[[], Arrays]) -> bytes:
    """The model at `precision`, with the same inputs and outputs.

    Only int8 calls `calibration`, for states from real play.
    """
    if precision == "fp32":
        return onnx
    from onnx import load_from_string

    whole, calibration = Builder(onnx), cache(calibration)
    if dynamics := whole.attached().get(DYNAMICS_GRAPH):
        steps = partial(_first_steps, onnx, calibration)
        whole.attach(DYNAMICS_GRAPH, Builder(lower_precision(dynamics, precision, steps)))
    model = load_from_string(whole.serialize())
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{index}"  # both converters tell nodes apart by name
    lowered = _to_fp16(model) if precision == "fp16" else _to_int8(model, calibration())
    return bytes(lowered.SerializeToString(deterministic=True))


def _first_steps(onnx: bytes, calibration: Callable[[], Arrays]) -> Arrays:
    """Inputs for a dynamics graph: the states' latent ones, each with another action."""
    from onnxruntime import InferenceSession

    session, signature = InferenceSession(onnx, providers=[CPU_PROVIDER]), Builder(onnx).signature()
    [latent] = session.run(["latent"], signature.completed(calibration()))
    return {"previous_latent": latent, "action": np.arange(len(latent)) % signature.actions}


def _to_fp16(model: "ModelProto") -> "ModelProto":
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    lowered: ModelProto = convert_float_to_float16(model, keep_io_types=True)
    OnnxModel.graph_topological_sort(lowered.graph, is_deterministic=True)
    return lowered


def _to_int8(model: "ModelProto", states: Arrays) -> "ModelProto":
    import onnx
    from onnxruntime import quantization
    from onnxruntime.quantization.quant_utils import add_pre_process_metadata

    layers = _nodes_to_quantise(model.graph)
    if not layers:
        raise BadInput(
            "This model has no float layer to quantise. Evaluate it with no --precision."
        )
    feeds = (_with_noise(model.graph, part) for part in split(states, CALIBRATION_BATCH))

    class CalibrationStates(quantization.CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> Arrays | None:
            return next(feeds, None)

    add_pre_process_metadata(model)  # or it advises that step through the root logger
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            CalibrationStates(),
            nodes_to_quantize=layers,
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on x86 without VNNI
            activation_type=quantization.QuantType.QUInt8,
            calibration_providers=[CPU_PROVIDER],
            extra_options={"QuantizeBias": False},  # CUDA cannot dequantise an int32 bias
        )
        return onnx.load(target)


def _nodes_to_quantise(graph: "GraphProto") -> list[str]:
    """The inner layers; in a network too shallow to have any, the hidden ones, or else all.

    An output layer's 256 levels would be wider than the action gaps, and the entries of a vector
    observation have unlike units, which one scale cannot serve.
    """
    feeds_activation: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in ACTIVATIONS or feeds_activation.intersection(node.output):
            feeds_activation.update(node.input)
    learned: set[str] = set()
    for node in graph.node:
        if node.op_type in WEIGHTED or learned.intersection(node.input):
            learned.update(node.output)
    weighted = [node for node in graph.node if node.op_type in WEIGHTED]
    hidden = [node for node in weighted if node.output[0] in feeds_activation]
    inner = [node for node in hidden if node.op_type == "Conv" or node.input[0] in learned]
    layers = inner or hidden or weighted
    outputs = {node.output[0] for node in layers}
    # A ReLU folds into its layer's quantisation, which doubles the levels.
    relus = [node for node in graph.node if node.op_type == "Relu" and node.input[0] in outputs]
    return [node.name for node in layers + relus]


def _with_noise(graph: "GraphProto", states: Arrays) -> Arrays:
    """The graph's own inputs alone. Noise is drawn, so that its layers are calibrated too."""
    feed = {}
    for source in graph.input:
        if source.name == "noise":
            size = (batch_length(states), source.type.tensor_type.shape.dim[1].dim_value)
            draws = np.random.default_rng(0).standard_normal(size, dtype=np.float32)
            feed["noise"] = np.sign(draws) * np.sqrt(np.abs(draws))
        else:
            feed[source.name] = states[source.name]
    return feed


def compute_type(precision: Precision, onnx: bytes, optimised: Callable[[], bytes]) -> str:
    """The types in which a provider multiplies, read from the graph that it runs."""
    # A user's own ONNX file may be in float64.
    matrices = [one for one in Builder(onnx).model.graph.initializer if len(one.dims) > 1]
    if precision == "fp32" and all(FLOATS.get(one.data_type) == "float32" for one in matrices):
        return "float32"
    graph = Builder(optimised()).model.graph
    stored = {tensor.name: FLOATS.get(tensor.data_type) for tensor in graph.initializer}
    found = set()
    for node in graph.node:
        if any(kind in node.op_type for kind in WEIGHTED):
            if "Q" in node.op_type or "Integer" in node.op_type:
                found.add("int8")
            else:
                # Weights that are not stored come from a Cast or a DequantizeLinear.
                found.add(stored.get(node.input[1]) or "float32")
    return "+".join(sorted(found, reverse=True)) or "float32"
