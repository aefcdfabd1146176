"""What plays episodes, be it local processes or a cluster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.spec import protocol
from evalsvc.spec.network import Head
from evalsvc.spec.options import Code, Device
from evalsvc.spec.run import Engine

OnProgress = Callable[[int, int], None]
"""Told how many more episodes and steps have been played."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """With a seed, all that decides an episode."""

    model: Path
    """An ONNX file that is named by its hash."""
    provider: str
    protocol: protocol.Protocol
    head: Head
    noise_size: int
    keep_distributions: bool
    env_factory: Code | None


def seats_for(job: Job) -> int:
    """How many episodes one worker plays at once. It changes speed alone."""
    if job.protocol.atari is None:
        return 16 if job.env_factory else 64
    if job.provider == CUDA_PROVIDER:
        return 16
    # An emulator takes 0.1 s to load, and a batch only saves reading the weights again.
    megabytes = job.model.stat().st_size >> 20
    return min(max(megabytes, 4), 16)


@dataclass(frozen=True, slots=True)
class Inference:
    outputs: dict[str, NDArray[Any]]
    seconds: list[float]
    """What each state took alone; empty unless timed."""


class Players(Protocol):
    workers: int

    def engine(self, model: Path, device: Device) -> Engine:
        """What would run `model`. Raises `MachineError` rather than fall back from `cuda`."""

    def play(self, job: Job, seeds: Sequence[int], folder: Path, on_progress: OnProgress) -> None:
        """Leave one shard a seed in `folder`, each as its episode ends, over any older one."""

    def infer(self, job: Job, observations: NDArray[Any], *, timed: bool = False) -> Inference:
        """The model's outputs with mean weights, on the engine that plays."""

    def close(self) -> None: ...
