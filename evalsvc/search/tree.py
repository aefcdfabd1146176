"""A batch of search trees in flat arrays. No operation mixes two trees."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evalsvc.search.compiled import compiled
from evalsvc.spec.episode import Doubles, Floats

Indices = NDArray[np.intp]


class Trees(NamedTuple):
    """B trees over A actions, which each gain one node a simulation.

    Node i of tree b has the number i * B + b, so the first B nodes are the roots.
    """

    children: Indices  # [nodes, A]; 0 for an action that was never tried
    prior: Doubles  # [nodes, A]
    parent: Indices
    visits: Indices  # one for the node's own evaluation, and one for each of a node below it
    reward: Doubles  # of the action that led to the node
    q: Doubles  # of that action
    network_value: Doubles
    value_sum: Doubles  # over the visits
    extremes: Doubles  # [B, 2]: the lowest and the highest Q that each tree has ever held
    margin: float  # as `Search` describes it

    @classmethod
    def of_roots(cls, prior: Doubles, value: Floats, simulations: int, margin: float) -> Self:
        """`prior` is [B, A], and `value` is [B, 1]."""
        batch, actions = prior.shape
        nodes = (simulations + 1) * batch
        trees = cls(
            children=np.zeros((nodes, actions), np.intp),
            prior=np.zeros((nodes, actions)),
            parent=np.zeros(nodes, np.intp),
            visits=np.ones(nodes, np.intp),
            reward=np.zeros(nodes),
            q=np.zeros(nodes),
            network_value=np.zeros(nodes),
            value_sum=np.zeros(nodes),
            extremes=np.full((batch, 2), (np.inf, -np.inf)),
            margin=float(margin),
        )
        trees.prior[:batch] = prior
        trees.network_value[:batch] = trees.value_sum[:batch] = value[:, 0]
        return trees


@compiled
def expand(
    trees: Trees,
    first: int,
    leaves: Indices,
    actions: Indices,
    policy: Floats,
    value: Floats,
    reward: Floats,
    gamma: float,
) -> None:
    """Give each leaf a child, numbered from `first`, and back its value up to the root."""
    for root in range(len(leaves)):
        node = first + root
        trees.children[leaves[root], actions[root]], trees.parent[node] = node, leaves[root]
        for action in range(policy.shape[1]):
            trees.prior[node, action] = policy[root, action]
        trees.reward[node], trees.network_value[node] = reward[root, 0], value[root, 0]
        trees.value_sum[node] = backed_up = trees.network_value[node]
        while node != root:
            trees.q[node] = trees.reward[node] + gamma * trees.value_sum[node] / trees.visits[node]
            trees.extremes[root, 0] = min(trees.extremes[root, 0], trees.q[node])
            trees.extremes[root, 1] = max(trees.extremes[root, 1], trees.q[node])
            backed_up, node = trees.reward[node] + gamma * backed_up, trees.parent[node]
            trees.value_sum[node] += backed_up
            trees.visits[node] += 1
