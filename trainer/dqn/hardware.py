"""Fitting a deep run to the machine: precision, threads and worker processes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from evalsvc_trainer.settings import DeepSettings

from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.protocol import Protocol
from evalsvc.system.errors import MachineError

MAX_THREADS = 16  # a batch of 32 has no work for more
VRAM_SHARE_FOR_REPLAY = 0.6


def game_workers(settings: DeepSettings, protocol: Protocol, device: str) -> int:
    """A GPU learns faster than one core emulates, and leaves the other cores free."""
    spare = min(settings.games, usable_cores() - 1)
    return spare if device == "cuda" and protocol.atari and spare > 1 else 0


def fitted(settings: DeepSettings, device: str) -> DeepSettings:
    """The settings with `auto` precision and threads decided. Small nets gain from neither."""
    large = settings.torso != "mlp"
    chosen: dict[str, Any] = {}
    if settings.precision == "auto":
        chosen["precision"] = "bf16" if large and _multiplies_bf16(device) else "fp32"
    if not settings.threads:
        spare = max(1, min(usable_cores() - settings.overlap, MAX_THREADS))
        chosen["threads"] = spare if large and device == "cpu" else 1
    return settings.model_copy(update=chosen)


def _multiplies_bf16(device: str) -> bool:
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def replay_device(size_bytes: int, device: torch.device) -> torch.device:
    """The GPU if the replay fits there with room to spare, else the host."""
    if device.type == "cuda" and size_bytes < VRAM_SHARE_FOR_REPLAY * torch.cuda.mem_get_info()[0]:
        return device
    if size_bytes > (total := psutil.virtual_memory().total):
        raise MachineError(
            f"The replay would grow to {size_bytes / 1e9:.1f} GB, and this machine has "
            f"{total / 1e9:.1f} GB. Lower it with --set replay_size=N."
        )
    return torch.device("cpu")


@contextmanager
def tuned_torch(threads: int) -> Iterator[None]:
    """Repeatable and fast settings, undone afterwards because the process may be the user's."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    # Adam's moments for dead units decay into denormals, which many CPUs handle very slowly.
    torch.set_flush_denormal(True)
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Stop glibc from returning each update's buffers to the kernel and faulting them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
