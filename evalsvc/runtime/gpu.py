"""The GPU as NVML sees it, without opening a CUDA context."""

import os
from functools import cache
from typing import Any

OLDEST_DRIVER = 580
KERNELS = ((7, 5), (8, 0), (9, 0), (12, 0))
"""The compute capabilities that ONNX Runtime's wheel is built for, with their later minors."""


class Gpu:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self.name = str(nvml.nvmlDeviceGetName(handle))
        self.driver = str(nvml.nvmlSystemGetDriverVersion())

    def obstacle(self) -> str | None:
        """Why ONNX Runtime cannot use it, and the remedy, as a phrase."""
        if int(self.driver.partition(".")[0]) < OLDEST_DRIVER:
            return f"the NVIDIA driver is {self.driver}; upgrade it to {OLDEST_DRIVER} or newer"
        try:
            major, minor = self._nvml.nvmlDeviceGetCudaComputeCapability(self._handle)
        except self._nvml.NVMLError:
            return None
        if any(major == built[0] and minor >= built[1] for built in KERNELS):
            return None
        return (
            f"ONNX Runtime has no kernels for the {self.name} (compute capability "
            f"{major}.{minor}); use a GPU of 7.5, 8.x, 9.x or 12.x"
        )

    def bytes_by_process(self) -> dict[int, int]:
        """Empty where the driver will not say."""
        try:
            processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except self._nvml.NVMLError:
            return {}
        return {process.pid: process.usedGpuMemory or 0 for process in processes}

    def bytes_in_use(self) -> int:
        try:
            return int(self._nvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        except self._nvml.NVMLError:
            return 0


@cache
def first_gpu() -> Gpu | None:
    """The first GPU that CUDA_VISIBLE_DEVICES allows, counting in PCI bus order."""
    import pynvml

    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    try:
        pynvml.nvmlInit()
        if wanted.isdigit():
            return Gpu(pynvml, pynvml.nvmlDeviceGetHandleByIndex(int(wanted)))
        return Gpu(pynvml, pynvml.nvmlDeviceGetHandleByUUID(wanted))
    except pynvml.NVMLError:
        return None


class VramReader:
    """This process's memory on the GPU. Make it before the process opens its context.

    In a container NVML gives the host's process ids, or none, so it is read three ways.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._earlier_processes = set(gpu.bytes_by_process())
        self._earlier_bytes = gpu.bytes_in_use()

    def read(self) -> tuple[int, str]:
        """The bytes, and how they were read."""
        by_process = self._gpu.bytes_by_process()
        if own := by_process.get(os.getpid()):
            return own, "nvml-own-process"
        new = [used for pid, used in by_process.items() if pid not in self._earlier_processes]
        if len(new) == 1 and new[0]:
            return new[0], "nvml-new-process"
        return max(self._gpu.bytes_in_use() - self._earlier_bytes, 0), "nvml-device-difference"
