"""What the training loop asks of a way of learning, deep or tabular."""

import typing
from dataclasses import dataclass
from typing import Any

import numpy as np

from evalsvc.spec.agent import Described


@dataclass(frozen=True, slots=True, kw_only=True)
class Round:
    """What happened in one stretch of steps."""

    end: int
    scores: list[float]
    updates: int
    loss_sum: float
    q_sum: float
    epsilon: float | None


class Method(typing.Protocol):
    def play_round(self, start: int, limit: int) -> Round:
        """Play and learn from step `start`, stopping at `limit` or before."""

    def weights(self) -> Described: ...

    def state(self) -> dict[str, Any]:
        """Tensors and plain values from which `restore` makes the next round the same."""

    def restore(self, state: dict[str, Any]) -> None: ...


def round_generators(seed: int, start: int, count: int) -> list[np.random.Generator]:
    """Independent generators for the round that begins at step `start` (-1 for the set-up).

    No random state outlives a round, so none is saved, and no thread can draw another's numbers.
    """
    return [
        np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(start + 1, stream)))
        for stream in range(count)
    ]


def next_multiple(step: int, period: int) -> int:
    return (step // period + 1) * period
