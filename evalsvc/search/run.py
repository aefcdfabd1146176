"""One search from each of a batch of states. No state's result depends on the others."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from evalsvc.search import rules
from evalsvc.search.tree import Indices, Trees, expand
from evalsvc.spec.episode import Doubles, Flags
from evalsvc.spec.search import SearchRule
from evalsvc.spec.signature import Arrays

Dynamics = Callable[[Arrays], Awaitable[Arrays]]
"""From `previous_latent` [B, ...] and `action` [B] to `reward` [B, 1] and the next state's
`latent`, `policy` [B, A] and `value` [B, 1]."""
RULES = {"puct": rules.PUCT, "puct_siblings": rules.PUCT_SIBLINGS, "gumbel": rules.GUMBEL}
DIRICHLET_ALPHA, NOISE_SHARE = 0.25, 0.25


@dataclass(frozen=True, slots=True)
class SearchResult:
    action: Indices  # [B]
    policy: Doubles  # [B, A]: pUCT's shares of the visits, or Gumbel's improved policy
    value: Doubles  # [B]
    visits: Indices  # [B, A]


async def search(
    dynamics: Dynamics,
    root: Arrays,
    *,
    rule: SearchRule,
    simulations: int,
    gamma: float,
    margin: float = 0.0,
    mask: Flags | None = None,
    noise: np.random.Generator | None = None,
) -> SearchResult:
    """`root` holds the states' `latent`, `policy` and `value`. Ties go to the lowest action.

    `mask` [B, A] binds the roots alone, since a model does not know what later states allow.
    `noise` makes the roots explore, for training.
    """
    allowed = np.ones(root["policy"].shape, np.bool_) if mask is None else mask
    prior, bias = _root_terms(root["policy"], allowed, rule, noise)
    trees, batch = Trees.of_roots(prior, root["value"], simulations, margin), len(prior)
    latents = np.empty((len(trees.q), *root["latent"].shape[1:]), root["latent"].dtype)
    latents[:batch] = root["latent"]
    schedules = [rules.halving_schedule(n, simulations) for n in allowed.sum(axis=1).tolist()]
    leaves, actions = np.zeros((2, batch), np.intp)
    for number, due in enumerate(np.array(schedules).T.copy(), 1):
        rules.descend(trees, RULES[rule], bias, due, leaves, actions)
        new = await dynamics({"previous_latent": latents.take(leaves, 0), "action": actions})
        latents[(first := number * batch) : first + batch] = new["latent"]
        expand(trees, first, leaves, actions, new["policy"], new["value"], new["reward"], gamma)
    return _result(trees, bias, rule)


def _root_terms(
    policy: Doubles, allowed: Flags, rule: SearchRule, noise: np.random.Generator | None
) -> tuple[Doubles, Doubles]:
    """The roots' priors, and what adds to their scores."""
    prior, bias = _shares(policy, allowed), np.where(allowed, 0.0, -np.inf)
    if rule == "gumbel":
        bias += np.log(np.maximum(prior, rules.SMALLEST_PRIOR))
        bias += noise.gumbel(size=prior.shape) if noise else 0
    elif noise:
        draws = noise.gamma(DIRICHLET_ALPHA, size=prior.shape)
        prior += NOISE_SHARE * (_shares(draws, allowed) - prior)
    return prior, bias


def _result(trees: Trees, bias: Doubles, rule: SearchRule) -> SearchResult:
    batch = len(bias)
    visits = np.where(children := trees.children[:batch], trees.visits[children], 0)
    scores, policy = visits.astype(float), visits / visits.sum(axis=1, keepdims=True)
    if rule == "gumbel":
        for root, most in enumerate(visits.max(axis=1).tolist()):
            rules.halving(trees, root, most, scores[root])
            rules.improved_policy(trees, root, policy[root])
        scores += bias
    value = trees.value_sum[:batch] / trees.visits[:batch]
    return SearchResult(scores.argmax(axis=1), policy, value, visits)


def _shares(weights: Doubles, allowed: Flags) -> Doubles:
    kept = np.maximum(weights, rules.SMALLEST_PRIOR, dtype=float, order="C") * allowed
    return np.asarray(kept / kept.sum(axis=1, keepdims=True))
