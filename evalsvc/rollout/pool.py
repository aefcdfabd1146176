"""What plays episodes, be it local processes or a cluster."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from evalsvc.agents.policy import Policy
from evalsvc.envs.watched import run_watched
from evalsvc.runtime.calls import ModelKey
from evalsvc.runtime.engine import CPU_PROVIDER, CUDA_PROVIDER, ChosenEngine
from evalsvc.runtime.meters import MemoryMeter
from evalsvc.spec.options import Device
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import Precision
from evalsvc.spec.signature import BATCH_BYTES, Arrays, Signature, rows_within
from evalsvc.system.errors import MachineError
from evalsvc.system.user_code import Code

OnProgress = Callable[[Sequence[int], int], None]
"""Told the seeds that have ended, and how many more steps have been played."""
GPU_ATARI_BATCH = 8
READY = "ready"
"""A worker's word that it now waits for a call."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """With a seed, all that decides an episode."""

    model: Path
    """An ONNX file that is named by its hash."""
    precision: Precision
    policy: Policy
    env_factory: Code | None
    step_timeout: float
    provider: str = CPU_PROVIDER
    keep_distributions: bool = False
    checks_mask: bool = False
    """Nobody has said whether it was trained with a mask, so a forbidden action is an error."""
    past_limit: bool = False
    """The game's own time limit is lifted."""

    @property
    def protocol(self) -> Protocol:
        return self.policy.protocol

    @property
    def signature(self) -> Signature:
        return self.policy.signature

    @property
    def model_key(self) -> ModelKey:
        tf32 = self.provider == CUDA_PROVIDER and self.precision == "fp16"
        return ModelKey(self.model, self.provider, tf32)

    @property
    def batch_size(self) -> int:
        """How many episodes one worker plays at once. It changes speed alone."""
        if self.protocol.atari is None:
            most = 128 if self.protocol.own_env else 64
        elif self.provider == CUDA_PROVIDER:
            most = GPU_ATARI_BATCH
        else:  # an emulator takes 0.1 s to load, and a batch only saves reading the weights again
            most = min(max(self.model.stat().st_size >> 20, 4), 16)
        return rows_within(BATCH_BYTES, self.signature.state_bytes, most)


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
        self.background.shutdown(cancel_futures=True)

    def engine(
        self, rollout: Rollout, device: Device, multiply_adds: int, episodes: int
    ) -> ChosenEngine:
        """What will play. Raises `MachineError` rather than fall back from `cuda`."""
        chosen = self._choose_engine(device, multiply_adds, rollout.precision)
        if chosen[0].device == "cuda":
            try:
                self._open_on_gpu(replace(rollout, provider=CUDA_PROVIDER), episodes)
            except MachineError as error:
                if device == "cuda":
                    raise
                logging.getLogger("evalsvc").warning("Running on the CPU. %s", error)
                return self._choose_engine("cpu", 0, rollout.precision)[0], "CUDA failed to open it"
        return chosen

    def run(self, job: Callable[[], Any], step_timeout: float) -> Any:
        """Runs the user's environment on this machine, watched for a hang or a crash."""
        return run_watched(job, step_timeout)

    def infer(self, rollout: Rollout, inputs: Arrays) -> Arrays:
        """The model's outputs, on the engine that plays."""
        return dict(self.call("infer", rollout, inputs))

    @abstractmethod
    def play(
        self, rollout: Rollout, seeds: Sequence[int], folder: Path, on_progress: OnProgress
    ) -> float:
        """Leave one shard a seed in `folder`, each as its episode ends, over any older one.

        Gives the seconds that the workers spent on it, in all. Any thread may call it.
        """

    @abstractmethod
    def call(self, method: str, rollout: Rollout, *arguments: object) -> Any:
        """Call a method of `Worker` in any one worker."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers."""

    @abstractmethod
    def _choose_engine(
        self, device: Device, multiply_adds: int, precision: Precision
    ) -> ChosenEngine: ...

    def _open_on_gpu(self, rollout: Rollout, episodes: int) -> None:
        self.call("open_on_gpu", rollout, 0)
