"""Meters for time by phase, and for peak RAM and VRAM over a process and its children."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import psutil

from evalsvc.runtime.gpu import Gpu, first_gpu

SAMPLE_SECONDS = 0.25


class PhaseClock:
    """Wall time by phase. A phase inside another is not counted twice."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start, counted = time.perf_counter(), self.total
        try:
            yield
        finally:
            inner = self.total - counted
            self.seconds[name] += time.perf_counter() - start - inner

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class MemoryMeter:
    """Samples in the background while open. Open it before anything uses the GPU.

    RAM is the sum of resident sets, so pages that processes share count once for each.
    """

    def __init__(self) -> None:
        self.peak_ram_bytes = 0
        self.peak_vram_bytes: int | None = None
        self.vram_method: str | None = None
        gpu = first_gpu()
        self._vram = VramReader(gpu) if gpu else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self.sample()

    def restart(self) -> None:
        """Forget the peaks so far."""
        self.peak_ram_bytes, self.peak_vram_bytes = 0, None

    def sample(self) -> None:
        """Take a reading now; call it before reading the peaks of an open meter."""
        own = psutil.Process()
        resident = {}
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error):
                resident[process.pid] = process.memory_info().rss
        self.peak_ram_bytes = max(self.peak_ram_bytes, sum(resident.values()))
        if self._vram:
            used, method = self._vram.read(set(resident))
            if used > (self.peak_vram_bytes or 0):
                self.peak_vram_bytes, self.vram_method = used, method

    def _watch(self) -> None:
        while not self._stop.wait(SAMPLE_SECONDS):
            self.sample()


class VramReader:
    """In a container NVML gives the host's process ids, or none, so it is read three ways."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._earlier_processes = set(gpu.bytes_by_process())
        self._earlier_bytes = gpu.bytes_in_use()

    def read(self, own_pids: set[int]) -> tuple[int, str]:
        by_process = self._gpu.bytes_by_process()
        if own := sum(used for pid, used in by_process.items() if pid in own_pids):
            return own, "nvml-own-process"
        new = [used for pid, used in by_process.items() if pid not in self._earlier_processes]
        if len(new) == 1 and new[0]:
            return new[0], "nvml-new-process"
        return self._gpu.bytes_in_use() - self._earlier_bytes, "nvml-device-difference"
