"""Keeping a GPU busy with small work: CUDA graphs and streams. On the CPU both do nothing."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Function = Callable[..., tuple[Tensor, ...]]


def graphed(function: Function, device: torch.device) -> Function:
    """`function`, with all its kernels launched at once. It takes tensors and Nones.

    It must not wait for the GPU, and what else it reads or writes must keep its address.
    """
    return _Graphs(function) if device.type == "cuda" else function


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Waits for no kernel. The driver takes its own copy, so `array` may change at once."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def urgent_stream(device: torch.device) -> torch.cuda.Stream | None:
    """A stream whose kernels go ahead of the main stream's."""
    return torch.cuda.Stream(priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]


class _Graphs:
    """One CUDA graph for each set of input shapes.

    cuDNN and cuBLAS must make their plans before a capture. So the first call with new shapes
    runs as usual, and the second is captured. No made-up input is ever needed.
    """

    def __init__(self, function: Function) -> None:
        self._function = function
        self._stream: torch.cuda.Stream | None = None
        self._pool = torch.cuda.graph_pool_handle()  # shared, since outputs are copied at once
        self._seen: set[Any] = set()
        self._graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], tuple[Tensor, ...]]] = {}

    def __call__(self, *inputs: Tensor | None) -> tuple[Tensor, ...]:
        shapes = tuple(None if part is None else part.shape for part in inputs)
        if shapes not in self._seen:
            self._seen.add(shapes)
            return self._function(*inputs)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(inputs)
        graph, fixed_inputs, outputs = self._graphs[shapes]
        for fixed, part in zip(fixed_inputs, inputs, strict=True):
            if fixed is not None:
                fixed.copy_(part)
        graph.replay()
        return tuple(output.clone() for output in outputs)

    def _capture(
        self, inputs: tuple[Tensor | None, ...]
    ) -> tuple[torch.cuda.CUDAGraph, list[Any], tuple[Tensor, ...]]:
        # cuBLAS has one workspace a stream, so graphs that run side by side need a stream each.
        # Kernels keep the priority of the stream on which they were captured.
        self._stream = self._stream or torch.cuda.Stream(  # type: ignore[no-untyped-call]
            priority=torch.cuda.current_stream().priority
        )
        gc.collect()  # freeing an earlier run's graph during a capture would spoil it
        graph = torch.cuda.CUDAGraph()
        fixed = [None if part is None else part.clone() for part in inputs]
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            outputs = self._function(*fixed)
        return graph, fixed, outputs
