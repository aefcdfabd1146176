"""Meters for time by phase, and for peak RAM over a process and its children."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

import psutil

from evalsvc.runtime.gpu import Gpu, VramReader

SAMPLE_SECONDS = 0.25
SHARE_OF_A_CORE = 0.02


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
    """Samples in the background while open. A page that processes share counts once in all."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        """With `gpu`, it also reads this process's own memory there."""
        self.peak_ram_bytes = self.peak_vram_bytes = 0
        self._vram = VramReader(gpu) if gpu else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def restart(self) -> None:
        """Forget the peak so far."""
        self.peak_ram_bytes = 0

    def sample(self) -> int:
        """Take a reading now, and give the peak RAM. Call it before reading an open meter."""
        now = family_ram_bytes(psutil.Process())
        self.peak_ram_bytes = peak = max(self.peak_ram_bytes, now)
        if self._vram:
            self.peak_vram_bytes = max(self.peak_vram_bytes, self._vram.read()[0])
        return peak

    def _watch(self) -> None:
        wait = SAMPLE_SECONDS
        while not self._stop.wait(wait):
            start = time.thread_time()
            self.sample()
            wait = max(SAMPLE_SECONDS, (time.thread_time() - start) / SHARE_OF_A_CORE)


def family_ram_bytes(parent: psutil.Process) -> int:
    """Of a process and all that it started: proportional set sizes, where the system has them."""
    total = 0
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total
