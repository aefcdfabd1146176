"""Real fp16 and static int8 versions of an exported model."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from evalsvc.spec.run import Precision


def compute_type(precision: Precision, device: str) -> str:
    """The type in which ONNX Runtime multiplies for such a model."""
    if precision == "fp32":
        return "float32"
    if precision == "fp16":
        return "float16" if device == "cuda" else "float32 (fp16 weights)"
    return "int8" if device == "cpu" else "float32 (int8 weights and activations)"


def lower_precision(
    onnx: bytes, precision: Precision, calibration: Callable[[], NDArray[Any]]
) -> bytes:
    """The model at `precision`, with the same inputs and outputs."""
    if precision == "fp32":
        return onnx
    raise NotImplementedError(precision)
