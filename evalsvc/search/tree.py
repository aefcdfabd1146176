"""A batch of search trees in flat arrays.

With small networks the time goes to NumPy's calls, not to arithmetic. So all nodes choose their
actions at once, and a whole path is backed up at once. No operation mixes two trees. Lookups
stand in for broadcasting, which costs several times as much a call.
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
ONE = np.array(1.0)
"""NumPy would convert a Python number at each call."""


class Trees:
    """B trees over A actions, which each gain one node a simulation.

    Node i of tree b has the number i * B + b, so the first B nodes are the roots. Only the first
    `size` exist yet. An edge is an action a at a node n, and has the number n * A + a.
    """

    def __init__(self, root: Arrays, prior: Doubles, simulations: int, gamma: float) -> None:
        """`root` holds `latent` [B, ...] and `value` [B, 1]; `prior` is [B, A]."""
        self.batch, self.actions = prior.shape
        self.size, self._gamma = self.batch, np.array(gamma, float)
        self._numbers = np.arange(nodes := (simulations + 1) * self.batch + 1)
        self.latent = np.empty((nodes, *root["latent"].shape[1:]), root["latent"].dtype)
        self.network_value = np.empty(nodes)
        self.node_visits = np.ones(nodes, np.intp)
        """One for the node's own evaluation, and one for each visit of an edge from it."""
        self._first_edge, self._chosen_edge = self._numbers * self.actions, np.full(nodes, NONE)
        self.tree_of_edge = (self._numbers % self.batch).repeat(self.actions)
        edges = nodes * self.actions
        self.prior, self.visits, self.return_sum, self._reward = np.zeros((4, edges))
        self.q = np.full(edges, np.nan)
        """The mean return through an edge; NaN until it is visited."""
        self.lowest, self.highest = np.full((2, self.batch), np.nan)
        """Of every Q that each tree has ever held."""
        self.return_sum[NONE] = np.nan  # which keeps the spare edge out of those extremes
        self._child = np.full(edges, NONE)
        self._no_nodes = np.full(self.batch, NONE).tobytes()
        weights = np.maximum(gamma ** np.arange(simulations, dtype=float), SMALLEST_WEIGHT)
        self._weights = weights[::-1, None].repeat(self.batch, axis=1)
        self._store(slice(0, self.batch), root, prior)

    def descend(self, actions: Indices) -> Indices:
        """The nodes [depth, B] that each tree passes, given the action of every node.

        The roots come last. A path that is shorter than others begins with `NONE`.
        """
        np.add(self._first_edge[: self.size], actions, self._chosen_edge[: self.size])
        following = self._child[self._chosen_edge]
        nodes, path, end = self._numbers[: self.batch], b"", self._no_nodes
        while (level := nodes.tobytes()) != end:
            nodes, path = following[nodes], level + path
        return np.ndarray((len(path) // len(end), self.batch), np.intp, path)

    def expand(self, path: Indices, leaves: Indices, predicted: Arrays) -> None:
        """Add a child to each path's deepest node, and back its value up the path."""
        new = slice(self.size, self.size + self.batch)
        self.size = new.stop
        self._store(new, predicted, predicted["policy"])
        last, edges = self._chosen_edge[leaves], self._chosen_edge[path]
        self._child[last] = self._numbers[new]
        reward = predicted["reward"].ravel().astype(float)
        self._reward[last] = reward + self._gamma * self.network_value[new]
        weights = self._weights[-len(path) :]
        returns = np.add.accumulate(self._reward[edges] * weights) / weights
        self._reward[last] = reward
        self.node_visits[path] += 1
        self.visits[edges] = visits = self.visits[edges] + ONE
        self.return_sum[edges] = sums = self.return_sum[edges] + returns
        self.q[edges] = q = sums / visits
        self.lowest = np.fmin(self.lowest, np.fmin.reduce(q))
        self.highest = np.fmax(self.highest, np.fmax.reduce(q))

    def by_action(self, edges: Doubles, nodes: int) -> Doubles:
        """The entries of the first `nodes`, as [A, nodes]."""
        return edges[: nodes * self.actions].reshape(nodes, -1).T.copy()

    def values(self, nodes: int) -> Doubles:
        """Of the first `nodes`: the mean of the network's value and every return since."""
        returns = sum_over_actions(self.by_action(self.return_sum, nodes))
        return (self.network_value[:nodes] + returns) / self.node_visits[:nodes]

    def _store(self, nodes: slice, predicted: Arrays, prior: Doubles) -> None:
        self.latent[nodes] = predicted["latent"]
        self.network_value[nodes] = predicted["value"].ravel()
        self.prior[nodes.start * self.actions : nodes.stop * self.actions] = prior.ravel()


def sum_over_actions(edges: Doubles) -> Doubles:
    """Of [A, nodes], in the actions' order. NumPy's sum takes another when there is one node."""
    return np.asarray(sum(edges[1:], edges[0]))
