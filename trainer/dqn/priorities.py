"""Proportional prioritised sampling (Schaul et al. 2016), a whole block of draws at a time."""

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]
Doubles = NDArray[np.float64]
MIN_ERROR = 1e-6


class Priorities:
    """A sum tree: node i holds the sum of nodes 2i and 2i + 1, and the leaves are the slots."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.alpha = alpha
        self._depth = (capacity - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self.sums = np.zeros(2 * self._first_leaf)
        self.highest = np.ones(1)

    def admit(self, slots: Slots) -> None:
        """New transitions get the highest priority so far, so that each is soon replayed."""
        self._set(slots, self.highest)

    def evict(self, slots: Slots) -> None:
        self._set(slots, np.zeros(1))

    def update(self, slots: Slots, errors: Doubles) -> None:
        priorities = np.maximum(errors, MIN_ERROR) ** self.alpha
        self.highest[0] = priorities.max(initial=self.highest[0])
        self._set(slots, priorities)

    def sample(self, rng: np.random.Generator, batches: int, size: int) -> Slots:
        """[batches, size] slots. Each batch has one from each of `size` equal shares of mass."""
        mass = (np.arange(size) + rng.random((batches, size))) * (self.sums[1] / size)
        nodes = np.ones((batches, size), np.int64)
        for _ in range(self._depth):
            nodes *= 2
            left = self.sums[nodes]
            # Rounding must never lead into an empty subtree.
            go_right = (mass >= left) & (self.sums[nodes + 1] > 0)
            mass -= left * go_right
            nodes += go_right
        return nodes - self._first_leaf

    def weights(self, slots: Slots, beta: float) -> Doubles:
        """Importance weights (N * P)**-beta of [batches, size] slots; each batch's largest is 1."""
        priorities = self.sums[slots + self._first_leaf]
        weights: Doubles = (priorities.min(axis=1, keepdims=True) / priorities) ** beta
        return weights

    def _set(self, slots: Slots, priorities: Doubles) -> None:
        if not len(slots):
            return
        nodes = slots + self._first_leaf
        self.sums[nodes] = priorities
        children = self.sums.reshape(-1, 2)
        for _ in range(self._depth):
            nodes //= 2
            pairs = children.take(nodes, axis=0)
            self.sums[nodes] = pairs[:, 0] + pairs[:, 1]
