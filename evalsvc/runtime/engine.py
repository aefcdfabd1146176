"""Chooses between CUDA and the CPU, and says which it was."""

import logging
from collections.abc import Callable

from evalsvc.runtime.gpu import first_gpu
from evalsvc.runtime.hardware import cpu_name, library_versions
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.errors import MachineError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
CUDA_LIBRARIES = ("nvidia-cublas", "nvidia-cudnn-cu13")


def choose_engine(device: Device, open_on_cuda: Callable[[], object]) -> Engine:
    """`open_on_cuda` raises `MachineError` unless the whole model runs there."""
    gpu = None if device == "cpu" else first_gpu()
    if gpu is None and device == "cuda":
        raise MachineError(
            "--device cuda needs an NVIDIA GPU and its driver, and none is visible. "
            "In Docker add --gpus all; otherwise use --device cpu."
        )
    if gpu is not None:
        try:
            open_on_cuda()
        except MachineError as error:
            if device == "cuda":
                raise
            logging.getLogger("evalsvc").warning("Running on the CPU. %s", error)
        else:
            cuda_versions = library_versions(CUDA_LIBRARIES) | {"nvidia-driver": gpu.driver}
            return Engine(
                device="cuda",
                device_name=gpu.name,
                provider=CUDA_PROVIDER,
                tf32=False,
                versions=library_versions() | cuda_versions,
            )
    return Engine(
        device="cpu",
        device_name=cpu_name(),
        provider=CPU_PROVIDER,
        tf32=False,
        versions=library_versions(),
    )
