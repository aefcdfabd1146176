"""The few calls of the CUDA runtime that ONNX Runtime's Python API lacks."""

import ctypes
from ctypes import byref, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from evalsvc.spec.signature import Port
from evalsvc.system.errors import MachineError

LIBRARY = "libcudart.so.13"
TO_DEVICE, TO_HOST, NON_BLOCKING = 1, 2, 1
INSTALL = 'Install the CUDA libraries from the project\'s folder with pip install ".[cuda]"'


class Cuda:
    """The process's one context, and the stream on which all its work is queued."""

    def __init__(self) -> None:
        ort.preload_dlls()
        try:
            self._library = ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise MachineError(
                f"CUDA did not load: {error}. {INSTALL}, or use --device cpu."
            ) from None
        self._library.cudaGetErrorString.restype = ctypes.c_char_p
        self.stream = c_void_p()
        self.call("cudaSetDevice", 0)
        self.call("cudaStreamCreateWithFlags", byref(self.stream), NON_BLOCKING)

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise MachineError(
                f"CUDA error {code} in {function}: "
                f"{self._library.cudaGetErrorString(code).decode()}. "
                "Check the GPU with nvidia-smi, or use --device cpu; finished episodes are kept."
            )


class CudaBuffer:
    """A batch on the GPU, and its twin in pinned host memory, which copies without staging."""

    def __init__(self, port: Port, rows: int) -> None:
        self._cuda, self._row_bytes, size = cuda(), port.size_bytes, rows * port.size_bytes
        self._host, self._device = c_void_p(), c_void_p()
        self._cuda.call("cudaMallocHost", byref(self._host), c_size_t(size))
        self._cuda.call("cudaMalloc", byref(self._device), c_size_t(size))
        self.address = self._device.value
        memory = (ctypes.c_char * size).from_address(self._host.value or 0)
        self.array: NDArray[Any] = np.ndarray((rows, *port.shape), port.dtype, memoryview(memory))
        self.array[...] = 0
        self.upload(rows)

    def upload(self, rows: int) -> None:
        self._copy(self._device, self._host, rows, TO_DEVICE)

    def download(self, rows: int) -> None:
        self._copy(self._host, self._device, rows, TO_HOST)

    def free(self) -> None:
        self._cuda.call("cudaFree", self._device)
        self._cuda.call("cudaFreeHost", self._host)

    def _copy(self, target: c_void_p, source: c_void_p, rows: int, direction: int) -> None:
        size = c_size_t(rows * self._row_bytes)
        self._cuda.call("cudaMemcpyAsync", target, source, size, direction, self._cuda.stream)


@cache
def cuda() -> Cuda:
    return Cuda()
