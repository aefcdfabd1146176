"""What one worker process keeps warm between jobs: sessions and loaded games."""

import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from evalsvc.envs.game import Game
from evalsvc.rollout.batch import Batch
from evalsvc.rollout.pool import Inference, Rollout
from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.runtime.session import Session, concatenate, open_session, split, without_noise
from evalsvc.spec.protocol import Protocol
from evalsvc.system.user_code import Code

WARM_JOBS = 2
"""A gate alternates between a candidate and its baseline."""


def own_session(model: Path, provider: str) -> Session:
    return open_session(model, provider, fixed_batch=provider == CUDA_PROVIDER)


class Player:
    def __init__(self, opener: Callable[[Path, str], Session] = own_session) -> None:
        self.session = lru_cache(WARM_JOBS)(opener)
        self._idle_games = lru_cache(WARM_JOBS)(self._no_games_yet)

    def table(self, rollout: Rollout) -> Batch:
        games = self._idle_games(rollout.protocol, rollout.env_factory)
        return Batch(rollout, self.session(rollout.model, rollout.provider), games)

    def infer(self, rollout: Rollout, observations: NDArray[Any], timed: bool) -> Inference:
        session = self.session(rollout.model, rollout.provider)
        inputs = without_noise(observations, rollout.noise_size)
        if not timed:
            return Inference(session.run(inputs), [])
        outputs, seconds = [], []
        for state in split(inputs, 1):
            start = time.perf_counter()
            outputs.append(session.run(state))
            seconds.append(time.perf_counter() - start)
        return Inference(concatenate(outputs), seconds)

    @staticmethod
    def _no_games_yet(protocol: Protocol, env_factory: Code | None) -> list[Game]:
        return []
