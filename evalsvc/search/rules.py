"""Which action a search tries at each node: MuZero's pUCT, or Gumbel MuZero's rule.

A rule writes a score for each action of one node. The first of the highest is tried.
"""

import math
from functools import cache

import numpy as np

from evalsvc.search.compiled import compiled
from evalsvc.search.tree import Indices, Trees
from evalsvc.spec.episode import Doubles

PUCT, PUCT_SIBLINGS, GUMBEL = range(3)
C_INIT, C_BASE = 1.25, 19_652
MOST_CONSIDERED, C_VISIT, C_SCALE = 16, 50, 0.1
SMALLEST_SPAN, SMALLEST_PRIOR = 1e-8, float(np.finfo(np.float32).tiny)


@compiled
def descend(
    trees: Trees, rule: int, bias: Doubles, due: Indices, leaves: Indices, actions: Indices
) -> None:
    """Follow each tree to an action that was never tried, and write its node and that action.

    `bias` [B, A] adds to the roots' scores. `due` [B] is this simulation's `halving_schedule`.
    """
    scores = np.empty(bias.shape[1])
    for root in range(len(leaves)):
        node = root
        while True:
            if rule == PUCT:
                puct(trees, node, trees.extremes[root, 0], trees.extremes[root, 1], scores)
            elif rule == PUCT_SIBLINGS:
                puct_by_siblings(trees, node, scores)
            elif node == root:
                halving(trees, node, due[root], scores)
            else:
                improved_policy(trees, node, scores)
                for action in range(len(scores)):
                    scores[action] -= _visits(trees, node, action) / trees.visits[node]
            if node == root:
                for action in range(len(scores)):
                    scores[action] += bias[root, action]
            best = 0
            for action in range(1, len(scores)):
                best = action if scores[action] > scores[best] else best
            if trees.children[node, best] == 0:
                break
            node = trees.children[node, best]
        leaves[root], actions[root] = node, best


@compiled
def puct(trees: Trees, node: int, lowest: float, highest: float, scores: Doubles) -> None:
    """Schrittwieser et al. 2020, with Q scaled between these extremes."""
    visits, span = trees.visits[node], max(highest - lowest, SMALLEST_SPAN)
    weight = math.sqrt(visits) * (C_INIT + math.log((visits + C_BASE + 1) / C_BASE))
    for action in range(len(scores)):
        scores[action] = trees.prior[node, action] * weight
        child = trees.children[node, action]
        if child > 0:
            scores[action] /= trees.visits[child] + 1
            scores[action] += (trees.q[child] - lowest) / span


@compiled
def puct_by_siblings(trees: Trees, node: int, scores: Doubles) -> None:
    """The extremes are those of the node's value and its actions' Q."""
    lowest = highest = trees.value_sum[node] / trees.visits[node]
    for action in range(len(scores)):
        child = trees.children[node, action]
        if child > 0:
            lowest, highest = min(lowest, trees.q[child]), max(highest, trees.q[child])
    puct(trees, node, lowest, highest, scores)


@compiled
def completed_sigma(trees: Trees, node: int, sigma: Doubles) -> None:
    """What Q adds to each logit (Danihelka et al. 2022).

    An untried action takes a mix of the network's value and the others' Q.
    """
    weights, weighted_q, most = 0.0, 0.0, 0
    for action in range(len(sigma)):
        child = trees.children[node, action]
        if child > 0:
            weight = max(trees.prior[node, action], SMALLEST_PRIOR)
            weights, weighted_q = weights + weight, weighted_q + weight * trees.q[child]
            most = max(most, trees.visits[child])
    mean_q, visits = weighted_q / max(weights, SMALLEST_PRIOR), trees.visits[node]
    mixed = (trees.network_value[node] + (visits - 1) * mean_q) / visits
    lowest, highest = math.inf, -math.inf
    for action in range(len(sigma)):
        child = trees.children[node, action]
        sigma[action] = trees.q[child] if child > 0 else mixed
        lowest, highest = min(lowest, sigma[action]), max(highest, sigma[action])
    span = max(highest - lowest, trees.margin * abs(trees.network_value[node]), SMALLEST_SPAN)
    for action in range(len(sigma)):
        sigma[action] = (C_VISIT + most) * C_SCALE * (sigma[action] - lowest) / span


@compiled
def improved_policy(trees: Trees, node: int, policy: Doubles) -> None:
    completed_sigma(trees, node, policy)
    total = 0.0
    for action in range(len(policy)):
        policy[action] = trees.prior[node, action] * math.exp(policy[action])
        total += policy[action]
    for action in range(len(policy)):
        policy[action] /= total


@compiled
def halving(trees: Trees, root: int, visits: int, scores: Doubles) -> None:
    """Sigma, for only those actions that have so many visits."""
    completed_sigma(trees, root, scores)
    for action in range(len(scores)):
        if _visits(trees, root, action) != visits:
            scores[action] = -math.inf


@compiled
def _visits(trees: Trees, node: int, action: int) -> int:
    child = trees.children[node, action]
    return int(trees.visits[child]) if child > 0 else 0


@cache
def halving_schedule(allowed: int, simulations: int) -> list[int]:
    """For each simulation, the visits that the action to try must have had so far."""
    considered = min(allowed, MOST_CONSIDERED)
    phases = max(1, math.ceil(math.log2(considered)))
    schedule: list[int] = []
    survivors, visits = considered, 0
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * survivors))):
            schedule += [visits] * survivors
            visits += 1
        survivors = max(min(2, considered), survivors // 2)
    return schedule[:simulations]
