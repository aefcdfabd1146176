"""The GPU as NVML sees it, without opening a CUDA context."""

import os
from functools import cache
from typing import Any


class Gpu:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self.name = str(nvml.nvmlDeviceGetName(handle))
        self.driver = str(nvml.nvmlSystemGetDriverVersion())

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
