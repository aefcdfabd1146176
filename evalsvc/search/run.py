"""One search from each of a batch of states. No state's result depends on the others."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np

from evalsvc.search.rules import Gumbel, Puct, PuctBySiblings, Rule
from evalsvc.search.tree import Indices, Trees
from evalsvc.spec.episode import Doubles, Flags
from evalsvc.spec.search import SearchRule
from evalsvc.spec.signature import Arrays

Dynamics = Callable[[Arrays], Awaitable[Arrays]]
"""From `previous_latent` [B, ...] and `action` [B] to `reward` [B, 1] and the next state's
`latent`, `policy` [B, A] and `value` [B, 1]."""
RULES: dict[SearchRule, type[Rule]] = {
    "puct": Puct,
    "puct_siblings": PuctBySiblings,
    "gumbel": Gumbel,
}


@dataclass(frozen=True, slots=True)
class SearchResult:
    action: Indices  # [B]
    policy: Doubles  # [B, A]: pUCT's shares of the visits, or Gumbel's improved policy
    value: Doubles  # [B]
    visits: Doubles  # [B, A]


async def search(
    dynamics: Dynamics,
    root: Arrays,
    *,
    rule: SearchRule,
    simulations: int,
    gamma: float,
    mask: Flags | None = None,
    noise: np.random.Generator | None = None,
) -> SearchResult:
    """`root` holds the states' `latent`, `policy` and `value`. Ties go to the lowest action.

    `mask` [B, A] binds the roots alone, since a model does not know what later states allow.
    `noise` makes the roots explore, for training.
    """
    policy = root["policy"].T.astype(float)
    allowed = np.ones(policy.shape, np.bool_) if mask is None else mask.T
    chooser = RULES[rule](policy, allowed, simulations, noise)
    trees = Trees(root, chooser.prior.T, simulations, gamma)
    for _ in range(simulations):
        actions = chooser.scores(trees).argmax(1)
        path = trees.descend(actions)
        leaves = np.maximum.reduce(path)  # a child's number is above its parent's
        step = {"previous_latent": trees.latent.take(leaves, 0), "action": actions[leaves]}
        trees.expand(path, leaves, await dynamics(step))
    action, found = chooser.outcome(trees)
    visits = trees.by_action(trees.visits, trees.batch)
    return SearchResult(action, found.T, trees.values(trees.batch), visits.T)
