"""A batch of search trees in flat arrays.

With small networks the time goes to NumPy's calls, not to arithmetic. So all nodes choose their
actions at once, and a whole path is backed up at once. No operation mixes two trees.
"""

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import Doubles
from evalsvc.spec.signature import Arrays

Indices = NDArray[np.intp]
NONE = -1
"""The child of an edge that was never taken. As an index, it is a spare last entry."""
SMALLEST_WEIGHT = 1e-250
"""Keeps a division by gamma ** depth finite. Nothing so deep can move a root's value."""


class Trees:
    """B trees over A actions, which each gain one node a simulation.

    Node i of tree b has the number i * B + b, so the first B nodes are the roots. Only the first
    `size` exist yet. An edge is an action at a node, and arrays of edges are [A, nodes].
    """

    def __init__(self, root: Arrays, prior: Doubles, simulations: int, gamma: float) -> None:
        """`root` holds `latent` [B, ...] and `value` [B, 1]; `prior` is [B, A]."""
        self.batch, actions = prior.shape
        self.size, self._gamma = self.batch, gamma
        room = (simulations + 1) * self.batch + 1
        self.latent = np.empty((room, *root["latent"].shape[1:]), root["latent"].dtype)
        self.network_value = np.empty(room)
        self.node_visits = np.ones(room, np.intp)
        """One for the node's own evaluation, and one for each visit of an edge from it."""
        self.prior = np.empty((actions, room))
        self.visits = np.zeros((actions, room))
        self.return_sum = np.zeros((actions, room))
        self.q = np.full((actions, room), np.nan)
        """The mean return through an edge; NaN until it is visited."""
        self.lowest, self.highest = np.full((2, self.batch), np.nan)
        """Of every Q that each tree has ever held."""
        self.return_sum[NONE, NONE] = np.nan  # which keeps the spare edge out of those extremes
        self._reward = np.zeros(actions * room)
        self._child = np.full(actions * room, NONE)
        self._chosen_edge = np.full(room, NONE)
        self._numbers, self._room = np.arange(room), room
        self._no_nodes = np.full(self.batch, NONE).tobytes()
        weights = np.maximum(gamma ** np.arange(simulations, dtype=float), SMALLEST_WEIGHT)
        self._weights = weights[::-1, None].repeat(self.batch, axis=1)
        self._store(slice(self.batch), root, prior)

    def descend(self, actions: Indices) -> Indices:
        """The nodes [depth, B] that each tree passes, given the action of every node.

        The roots come last. A path that is shorter than others begins with `NONE`.
        """
        np.add(actions * self._room, self._numbers[: self.size], out=self._chosen_edge[: self.size])
        following = self._child[self._chosen_edge]
        nodes, levels = self._numbers[: self.batch], []
        while (level := nodes.tobytes()) != self._no_nodes:
            levels.append(level)
            nodes = following[nodes]
        return np.frombuffer(b"".join(reversed(levels)), np.intp).reshape(-1, self.batch)

    def expand(self, path: Indices, leaves: Indices, predicted: Arrays) -> None:
        """Add a child to each path's deepest node, and back its value up the path."""
        new = slice(self.size, self.size + self.batch)
        self.size = new.stop
        self._store(new, predicted, predicted["policy"])
        last, edges = self._chosen_edge[leaves], self._chosen_edge[path]
        self._child[last] = self._numbers[new]
        reward = predicted["reward"][:, 0].astype(float)
        self._reward[last] = reward + self._gamma * self.network_value[new]
        weights = self._weights[-len(path) :]
        returns = np.add.accumulate(self._reward[edges] * weights) / weights
        self._reward[last] = reward
        self.node_visits[path] += 1
        all_visits, all_sums = self.visits.ravel(), self.return_sum.ravel()
        all_visits[edges] = visits = all_visits[edges] + 1.0
        all_sums[edges] = sums = all_sums[edges] + returns
        self.q.ravel()[edges] = q = sums / visits
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(q))
        self.highest = np.fmax(self.highest, np.fmax.reduce(q))

    def values(self, nodes: int) -> Doubles:
        """Of the first `nodes`: the mean of the network's value and every return since."""
        total = self.network_value[:nodes] + sum_over_actions(self.return_sum[:, :nodes])
        return total / self.node_visits[:nodes]

    def _store(self, nodes: slice, predicted: Arrays, prior: Doubles) -> None:
        self.latent[nodes] = predicted["latent"]
        self.network_value[nodes] = predicted["value"][:, 0]
        self.prior[:, nodes] = prior.T


def sum_over_actions(edges: Doubles) -> Doubles:
    """In the actions' order. NumPy's own sum takes another order when there is one column."""
    return np.asarray(sum(edges[1:], edges[0]))
