"""The search against worked examples, a plain recursive search, and mctx."""

import functools
import math
import subprocess
import sys

import numpy as np
import pytest

from evalsvc.runtime.calls import finish
from evalsvc.search.rules import completed_sigma, improved_policy, puct
from evalsvc.search.run import RULES, search
from evalsvc.search.tree import Trees
from evalsvc.spec.signature import take
from tests.support import ROOT

STATES = 97


class TableModel:
    """A random finite world. Lookups give the same bits in any library and any batch."""

    def __init__(self, seed, actions, sharpness=1.0):
        draw = np.random.default_rng(seed)
        self.following = draw.integers(STATES, size=(STATES, actions))
        self.reward = draw.normal(size=(STATES, actions))
        self.value = draw.normal(3, 2, STATES)
        self.policy = draw.dirichlet(np.full(actions, 1 / sharpness), STATES) + 1e-9
        self.policy /= self.policy.sum(axis=1, keepdims=True)

    def at(self, states):
        return {"latent": states, "policy": self.policy[states], "value": self.value[states, None]}

    async def dynamics(self, inputs):
        edge = inputs["previous_latent"], inputs["action"]
        return self.at(self.following[edge]) | {"reward": self.reward[edge][:, None]}

    def search(self, states, **settings):
        return finish(search(self.dynamics, self.at(np.asarray(states)), **settings))


def masks(seed, rows, actions):
    mask = np.random.default_rng(seed).random((rows, actions)) < 0.6
    mask[np.arange(rows), np.arange(rows) % actions] = True
    return mask


def one_root(prior, visits, q, value, margin=0):
    """Its first two actions were tried."""
    trees = Trees.of_roots(np.array([prior]), np.array([[value]]), 2, margin)
    trees.children[0, :2], trees.visits[:], trees.q[1:] = (1, 2), visits, q
    return trees


def test_puct_scores_of_the_worked_example():
    trees = one_root((0.6, 0.3, 0.1), (10, 7, 3), (2.994, 3.988), 0)
    puct(trees, 0, 2.0, 5.0, scores := np.empty(3))
    np.testing.assert_allclose(scores, (0.627930, 0.959263, 0.395462), atol=1e-6)


def test_completed_q_of_the_worked_example():
    trees = one_root((0.5, 0.3, 0.2), (4, 2, 1), (0.2, 0.8), 0.5)
    completed_sigma(trees, 0, sigma := np.empty(3))
    np.testing.assert_allclose(sigma, (0, 5.2, 2.1125))
    improved_policy(trees, 0, policy := np.empty(3))
    np.testing.assert_allclose(policy, (0.008844, 0.961904, 0.029252), atol=1e-6)


@pytest.mark.parametrize(("margin", "expected"), [(0, 5.2), (0.001, 5.2), (0.02, 5.2 * 0.5 / 2)])
def test_a_spread_of_q_within_the_margin_counts_for_less(margin, expected):
    trees = one_root((0.5, 0.5), (4, 2, 1), (-100.5, -100), -100, margin)
    completed_sigma(trees, 0, sigma := np.empty(2))
    np.testing.assert_allclose(sigma, (0, expected))


def test_sequential_halving_of_the_worked_example():
    model = TableModel(0, 4)
    model.reward[:], model.policy[:] = np.arange(4), 0.25
    found = model.search([0], rule="gumbel", simulations=16, gamma=0)
    assert found.visits.tolist() == [[2, 2, 6, 6]] and found.action.tolist() == [3]
    np.testing.assert_allclose(found.policy[0], (0.003128, 0.020227, 0.1308, 0.845845), atol=1e-6)


def plain_search(model, state, simulations, gamma, allowed):
    """The paper's pUCT, one node at a time."""
    seen = []

    def new(state, prior):
        return {"state": state, "prior": prior, "n": 1, "sum": model.value[state], "children": {}}

    def q(node, action):
        child = node["children"][action]
        return model.reward[node["state"], action] + gamma * child["sum"] / child["n"]

    def score(node, action):
        n, child = node["n"], node["children"].get(action)
        weight = math.sqrt(n) * (1.25 + math.log((n + 19_653) / 19_652))
        if child is None:
            return node["prior"][action] * weight
        scaled = (q(node, action) - min(seen)) / max(max(seen) - min(seen), 1e-8)
        return scaled + node["prior"][action] * weight / (1 + child["n"])

    def visit(node, actions):
        action = max(actions, key=lambda action: score(node, action))
        if action in node["children"]:
            later = visit(node["children"][action], range(len(allowed)))
        else:
            reached = model.following[node["state"], action]
            node["children"][action] = new(reached, model.policy[reached])
            later = model.value[reached]
        seen.append(q(node, action))
        total = model.reward[node["state"], action] + gamma * later
        node["n"], node["sum"] = node["n"] + 1, node["sum"] + total
        return total

    root = new(state, model.policy[state] * allowed / (model.policy[state] @ allowed))
    for _ in range(simulations):
        visit(root, np.flatnonzero(allowed))
    visits = [root["children"].get(action, {"n": 0})["n"] for action in range(len(allowed))]
    return visits, root["sum"] / root["n"]


@pytest.mark.parametrize(
    ("actions", "gamma", "sharpness"), [(2, 0.997, 1), (4, 0.9, 1), (3, 0.2, 30), (9, 1, 1)]
)
def test_puct_equals_a_plain_recursive_search(actions, gamma, sharpness):
    model, mask = TableModel(actions, actions, sharpness), masks(1, 12, actions)
    found = model.search(range(12), rule="puct", simulations=60, gamma=gamma, mask=mask)
    for state in range(12):
        visits, value = plain_search(model, state, 60, gamma, mask[state])
        assert found.visits[state].tolist() == visits
        assert found.value[state] == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("actions", [1, 2, 18])
def test_no_bit_of_a_result_depends_on_the_batch(rule, actions):
    model, mask = TableModel(5, actions), masks(2, 13, actions)
    settings = {"rule": rule, "simulations": 25, "gamma": 0.99}
    together = model.search(range(13), mask=mask, **settings)
    assert not together.visits[~mask].any() and not together.policy[~mask].any()
    assert mask[np.arange(13), together.action].all()
    for rows in ([0], [7], [12, 3, 5]):
        apart = model.search(rows, mask=mask[rows], **settings)
        for name in ("action", "policy", "value", "visits"):
            np.testing.assert_array_equal(getattr(apart, name), getattr(together, name)[rows])


@pytest.mark.parametrize("rule", RULES)
def test_ties_go_to_the_lowest_action(rule):
    model = TableModel(0, 3)
    model.reward[:], model.value[:], model.policy[:] = 0, 0, 1 / 3
    found = model.search([0], rule=rule, simulations=2, gamma=1, mask=np.array([[0, 1, 1]], bool))
    assert found.visits.tolist() == [[0, 1, 1]] and found.action.tolist() == [1]


@pytest.mark.parametrize("rule", RULES)
def test_noise_explores_among_the_allowed_actions(rule):
    model, mask = TableModel(0, 4), np.tile([True, False, True, True], (200, 1))
    model.reward[:], model.value[:], model.policy[:] = 0, 0, 0.25
    noise = np.random.default_rng(0)
    found = model.search([0] * 200, rule=rule, simulations=4, gamma=1, mask=mask, noise=noise)
    assert set(found.action) == {0, 2, 3}


def every_rules_bits():
    model, mask = TableModel(1, 5), masks(3, 6, 5)
    model.reward, model.value, model.policy = (
        array.astype(np.float32) for array in (model.reward, model.value, model.policy)
    )
    found = [model.search(range(6), rule=r, simulations=30, gamma=0.97, mask=mask) for r in RULES]
    return repr([(one.action.tolist(), one.policy.tolist(), one.value.tolist()) for one in found])


def test_no_bit_depends_on_whether_numba_is_installed():
    pytest.importorskip("numba")
    code = "import sys; sys.modules['numba'] = None; from tests.search.test_search import *; "
    command = [sys.executable, "-c", code + "print(every_rules_bits())"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == every_rules_bits()


def test_a_root_is_left_as_it_was():
    model = TableModel(0, 3)
    root = model.at(np.arange(4))
    before, noise = take(root, np.arange(4)), np.random.default_rng(0)
    finish(search(model.dynamics, root, rule="puct", simulations=5, gamma=1, noise=noise))
    np.testing.assert_equal(root, before)


@pytest.mark.parametrize(
    ("rule", "visits", "values"),
    [
        ("puct_siblings", [[0, 49, 1, 0], [0, 1, 7, 42]], [6.10076128, 4.43207112]),
        ("gumbel", [[6, 19, 19, 6], [6, 6, 19, 19]], [4.19223885, 4.43755459]),
    ],
)
def test_the_search_gives_what_mctx_once_gave(rule, visits, values):
    found = TableModel(3, 4).search([0, 1], rule=rule, simulations=50, gamma=0.97)
    assert found.visits.tolist() == visits
    np.testing.assert_allclose(found.value, values, atol=1e-8)


def by_mctx(model, rule, mask, simulations, gamma):
    mctx = pytest.importorskip("mctx", reason="the oracle is not installed: pip install mctx")
    import jax

    jax.config.update("jax_enable_x64", True)
    following, reward, value, logits = map(
        jax.numpy.asarray, (model.following, model.reward, model.value, np.log(model.policy))
    )

    def step(_, __, action, state):
        reached = following[state, action]
        return mctx.RecurrentFnOutput(
            reward=reward[state, action],
            discount=jax.numpy.full(len(state), gamma),
            prior_logits=logits[reached],
            value=value[reached],
        ), reached

    states = jax.numpy.arange(len(mask))
    root = mctx.RootFnOutput(prior_logits=logits[states], value=value[states], embedding=states)
    policy = {
        "gumbel": functools.partial(mctx.gumbel_muzero_policy, gumbel_scale=0.0),
        "puct_siblings": functools.partial(mctx.muzero_policy, dirichlet_fraction=0.0),
    }[rule]
    return policy(None, jax.random.key(0), root, step, simulations, invalid_actions=~mask)


@pytest.mark.parametrize("rule", ["puct_siblings", "gumbel"])
@pytest.mark.parametrize("actions", [4, 30])
def test_the_search_equals_mctx(rule, actions):
    model, mask = TableModel(3, actions), masks(4, 40, actions)
    theirs = by_mctx(model, rule, mask, 50, 0.97)
    ours = model.search(range(40), rule=rule, simulations=50, gamma=0.97, mask=mask)
    summary = theirs.search_tree.summary()
    np.testing.assert_array_equal(ours.visits, summary.visit_counts)
    np.testing.assert_allclose(ours.value, summary.value, atol=1e-9)
    np.testing.assert_allclose(ours.policy, theirs.action_weights, atol=1e-7)
    if rule == "gumbel":  # its pUCT draws the action
        np.testing.assert_array_equal(ours.action, theirs.action)
