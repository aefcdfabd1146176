"""What plays episodes, be it local processes or a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from numpy.typing import NDArray

from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.runtime.meters import MemoryMeter
from evalsvc.spec import protocol
from evalsvc.spec.network import Head
from evalsvc.spec.options import Device
from evalsvc.spec.results.measurements import Engine
from evalsvc.system.user_code import Code

OnProgress = Callable[[int, int], None]
"""Told how many more episodes and steps have been played."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """With a seed, all that decides an episode."""

    model: Path
    """An ONNX file that is named by its hash."""
    provider: str
    protocol: protocol.Protocol
    head: Head
    noise_size: int
    keep_distributions: bool
    env_factory: Code | None


def seats_for(rollout: Rollout) -> int:
    """How many episodes one worker plays at once. It changes speed alone."""
    if rollout.protocol.atari is None:
        return 16 if rollout.env_factory else 64
    if rollout.provider == CUDA_PROVIDER:
        return 16
    # An emulator takes 0.1 s to load, and a batch only saves reading the weights again.
    megabytes = rollout.model.stat().st_size >> 20
    return min(max(megabytes, 4), 16)


@dataclass(frozen=True, slots=True)
class Inference:
    outputs: dict[str, NDArray[Any]]
    seconds: list[float]
    """What each state took alone; empty unless timed."""


@dataclass(frozen=True, slots=True)
class Progress:
    """How far one request for episodes has come. Reused episodes count as done."""

    name: str
    episodes_done: int
    episodes: int
    steps: int


class Pool(ABC):
    workers: int

    def __init__(self, progress: Callable[[Progress], None] | None) -> None:
        self.progress = progress
        self.memory = MemoryMeter()
        self.background = ThreadPoolExecutor(1)
        """For what this process can do while it waits for the workers."""

    def __enter__(self) -> Self:
        self.memory.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.memory.__exit__()
        self.background.shutdown()

    @abstractmethod
    def engine(self, model: Path, device: Device) -> Engine:
        """What would run `model`. Raises `MachineError` rather than fall back from `cuda`."""

    @abstractmethod
    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> None:
        """Leave one shard a seed in `folder`, each as its episode ends, over any older one."""

    @abstractmethod
    def infer(
        self, rollout: Rollout, observations: NDArray[Any], *, timed: bool = False
    ) -> Inference:
        """The model's outputs with mean weights, on the engine that plays."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers."""
