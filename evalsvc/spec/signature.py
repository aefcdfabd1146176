"""What a model takes and gives, by name."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.network import Head
from evalsvc.spec.search import Search

Arrays = dict[str, NDArray[Any]]
"""Inputs or outputs by name. In a batch, each has the batch as its first axis."""
MAIN_GRAPH = ""
"""The graph that takes the observation. Any others ride in its metadata, under `GRAPH_KEY`."""
GRAPH_KEY = "evalsvc.graph."
BATCH_BYTES = 8 << 20
"""The most that one batch of states may hold, however large a state is."""


@dataclass(frozen=True, slots=True)
class Port:
    """One input or output, without the batch."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def zeros(self, *batch: int) -> NDArray[Any]:
        return np.zeros((*batch, *self.shape), self.dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class Signature:
    """Of a model's main graph. docs/architecture.md lists the names."""

    kind: str
    """The module in `evalsvc.agents` that plays it."""
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    head: Head
    search: Search | None = None

    @property
    def actions(self) -> int:
        return (self.outputs.get("q") or self.outputs["policy"]).shape[0]

    @property
    def state_bytes(self) -> int:
        return sum(port.size_bytes for name, port in self.inputs.items() if name != "noise")

    def completed(self, inputs: Arrays) -> Arrays:
        """With zeros for what is absent: no noise, and the memory with which an episode starts."""
        rows = batch_length(inputs)
        return {
            name: np.ascontiguousarray(inputs[name]) if name in inputs else port.zeros(rows)
            for name, port in self.inputs.items()
        }


def only_allowed(worth: NDArray[Any], mask: NDArray[np.bool_] | None) -> NDArray[Any]:
    """With -inf for each forbidden action."""
    return worth if mask is None else np.where(mask, worth, -np.inf)


def preferences(outputs: Arrays) -> NDArray[Any]:
    """How much the agent wants each action: its Q, or else its probability."""
    return outputs["q" if "q" in outputs else "policy"]


def rows_within(size_bytes: int, row_bytes: int, most: int) -> int:
    """How many rows fit, from 1 to `most`."""
    return max(1, min(most, size_bytes // max(row_bytes, 1)))


def batch_length(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def take(arrays: Arrays, rows: Any) -> Arrays:
    return {name: array[rows] for name, array in arrays.items()}


def split(arrays: Arrays, size: int) -> list[Arrays]:
    return [take(arrays, slice(at, at + size)) for at in range(0, batch_length(arrays), size)]


def stack(states: list[Arrays]) -> Arrays:
    return {name: np.array([state[name] for state in states]) for name in states[0]}


def concatenate(batches: list[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
