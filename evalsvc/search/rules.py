"""Which action a search tries at each node: MuZero's pUCT, or Gumbel MuZero's rule."""

import math
from abc import ABC, abstractmethod
from functools import cache

import numpy as np

from evalsvc.search.tree import ONE, Indices, Trees, sum_over_actions
from evalsvc.spec.episode import Doubles, Flags

C_INIT, C_BASE = 1.25, 19_652
DIRICHLET_ALPHA, NOISE_SHARE = 0.25, 0.25
MOST_CONSIDERED, C_VISIT, C_SCALE = 16, 50, 0.1
SMALLEST_SPAN, SMALLEST_PRIOR = np.array(1e-8), float(np.finfo(np.float32).tiny)


class Rule(ABC):
    """For one search of B trees. Its arrays are [A, B]."""

    def __init__(
        self, policy: Doubles, allowed: Flags, simulations: int, noise: np.random.Generator | None
    ) -> None:
        self.prior = normalised(np.maximum(policy, SMALLEST_PRIOR) * allowed)
        """At the roots."""
        self._penalty = np.where(allowed, 0.0, -np.inf)

    @abstractmethod
    def scores(self, trees: Trees) -> Doubles:
        """[nodes, A]. Each node tries the first of its actions with the highest."""

    @abstractmethod
    def outcome(self, trees: Trees) -> tuple[Indices, Doubles]:
        """The action to play at each root, and the policy that the search found."""


class Puct(Rule):
    """Schrittwieser et al. 2020. Q is scaled by the extremes of its whole tree."""

    def __init__(
        self, policy: Doubles, allowed: Flags, simulations: int, noise: np.random.Generator | None
    ) -> None:
        super().__init__(policy, allowed, simulations, noise)
        self._weights, self._masked = exploration_weights(simulations), not allowed.all()
        if noise:
            draws = np.maximum(noise.gamma(DIRICHLET_ALPHA, size=policy.shape), SMALLEST_PRIOR)
            self.prior += NOISE_SHARE * (normalised(draws * allowed) - self.prior)

    def scores(self, trees: Trees) -> Doubles:
        edges = trees.size * trees.actions
        scores = self._weights[trees.node_visits[: trees.size]].repeat(trees.actions)
        scores *= trees.prior[:edges]
        scores /= trees.visits[:edges] + ONE
        scores += np.fmax(self._scaled_q(trees, edges), np.zeros(edges))  # 0 if never visited
        by_node = scores.reshape(-1, trees.actions)
        if self._masked:
            by_node[: trees.batch] += self._penalty.T
        return by_node

    def outcome(self, trees: Trees) -> tuple[Indices, Doubles]:
        visits = trees.by_action(trees.visits, trees.batch)
        return visits.argmax(axis=0), normalised(visits)

    def _scaled_q(self, trees: Trees, edges: int) -> Doubles:
        owners, spans = trees.tree_of_edge[:edges], _span(trees.lowest, trees.highest)
        return (trees.q[:edges] - trees.lowest[owners]) / spans[owners]


class PuctBySiblings(Puct):
    """Q is scaled by the extremes of the parent's value and the siblings' Q."""

    def _scaled_q(self, trees: Trees, edges: int) -> Doubles:
        q, value = trees.by_action(trees.q, trees.size), trees.values(trees.size)
        lowest, highest = np.fmin(np.fmin.reduce(q), value), np.fmax(np.fmax.reduce(q), value)
        return _between(q, lowest, highest).T.ravel()


class Gumbel(Rule):
    """Danihelka et al. 2022: sequential halving at the root, and the improved policy below it."""

    def __init__(
        self, policy: Doubles, allowed: Flags, simulations: int, noise: np.random.Generator | None
    ) -> None:
        super().__init__(policy, allowed, simulations, noise)
        self._logits = np.log(np.maximum(self.prior, SMALLEST_PRIOR)) + self._penalty
        if noise:
            self._logits += noise.gumbel(size=policy.shape)
        considered = np.minimum(allowed.sum(axis=0), MOST_CONSIDERED).tolist()
        self._due = np.array([halving_schedule(count, simulations) for count in considered]).T

    def scores(self, trees: Trees) -> Doubles:
        size, roots = trees.size, trees.batch
        sigma, improved = self._improved(trees, size)
        scores = improved - trees.by_action(trees.visits, size) / trees.node_visits[:size]
        scores[:, :roots] = self._among(trees, self._due[size // roots - 1], sigma[:, :roots])
        return scores.T

    def outcome(self, trees: Trees) -> tuple[Indices, Doubles]:
        sigma, improved = self._improved(trees, trees.batch)
        most = trees.by_action(trees.visits, trees.batch).max(axis=0)
        return self._among(trees, most, sigma).argmax(axis=0), improved

    def _among(self, trees: Trees, visits: Doubles, sigma: Doubles) -> Doubles:
        """The roots' scores, for only those actions that have so many visits."""
        due = trees.by_action(trees.visits, trees.batch) == visits
        return np.where(due, self._logits + sigma, -np.inf)

    def _improved(self, trees: Trees, nodes: int) -> tuple[Doubles, Doubles]:
        prior, visits, q = (trees.by_action(x, nodes) for x in (trees.prior, trees.visits, trees.q))
        sigma = completed_sigma(prior, visits, q, trees.network_value[:nodes])
        return sigma, normalised(prior * np.exp(sigma))


def completed_sigma(prior: Doubles, visits: Doubles, q: Doubles, value: Doubles) -> Doubles:
    """What Q adds to each logit. An unvisited action takes a mix of `value` and the others' Q."""
    visited, total = visits > 0, visits.sum(axis=0)
    weights = np.maximum(prior, SMALLEST_PRIOR) * visited
    weighted = sum_over_actions(np.where(visited, weights * q, 0.0))
    mean_q = weighted / np.maximum(sum_over_actions(weights), SMALLEST_PRIOR)
    completed = np.where(visited, q, (value + total * mean_q) / (total + 1))
    scaled = _between(completed, completed.min(axis=0), completed.max(axis=0))
    return np.asarray((C_VISIT + visits.max(axis=0)) * C_SCALE * scaled)


@cache
def halving_schedule(considered: int, simulations: int) -> list[int]:
    """For each simulation, the visits that the action to try must have had so far."""
    phases = max(1, math.ceil(math.log2(considered)))
    schedule: list[int] = []
    survivors, visits = considered, 0
    while len(schedule) < simulations:
        for _ in range(max(1, simulations // (phases * survivors))):
            schedule += [visits] * survivors
            visits += 1
        survivors = max(min(2, considered), survivors // 2)
    return schedule[:simulations]


@cache
def exploration_weights(simulations: int) -> Doubles:
    """pUCT's factor on the prior, by the visits of the parent."""
    visits = np.arange(simulations + 2)
    return np.asarray(np.sqrt(visits) * (C_INIT + np.log((visits + C_BASE + 1) / C_BASE)))


def normalised(weights: Doubles) -> Doubles:
    return weights / sum_over_actions(weights)


def _between(q: Doubles, lowest: Doubles, highest: Doubles) -> Doubles:
    return (q - lowest) / _span(lowest, highest)


def _span(lowest: Doubles, highest: Doubles) -> Doubles:
    return np.maximum(highest - lowest, SMALLEST_SPAN)
