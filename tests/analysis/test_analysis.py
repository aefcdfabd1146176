"""Returns, stalls and CVaR against closed forms, SciPy and slow plain versions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalsvc.analysis.distributions import cvar, summarise
from evalsvc.analysis.returns import hidden_tail_steps, realised_returns, td_errors
from evalsvc.analysis.scores.summary import human_normalised
from evalsvc.analysis.stalls import stalled_states
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import Episode
from evalsvc.spec.network import Head, midpoints


def episode(rewards, end_reason="terminated", life_lost=None, repeated=None, q=None):
    steps = len(rewards)
    return Episode(
        seed=0,
        end_reason=end_reason,
        trace_sha256="",
        actions=np.zeros(steps, np.int32),
        rewards=np.array(rewards, float),
        life_lost=np.zeros(steps, bool) if life_lost is None else np.array(life_lost),
        repeated=np.zeros(steps, bool) if repeated is None else np.array(repeated),
        q=np.zeros((steps, 2), np.float32) if q is None else np.array(q, np.float32),
        value=np.zeros(steps, np.float32),
    )


@given(
    steps=st.lists(st.tuples(st.sampled_from([0, 0.5, -3, 7]), st.booleans()), min_size=1),
    gamma=st.sampled_from([0, 0.3, 0.9, 1]),
    clip=st.sampled_from([False, True, "sign"]),
    life_ends=st.booleans(),
    truncated=st.booleans(),
)
def test_returns_match_a_plain_sum(steps, gamma, clip, life_ends, truncated):
    rewards, lost = zip(*steps, strict=True)
    transform = {False: float, True: lambda r: max(-1, min(1, r)), "sign": np.sign}[clip]

    def plain(start):
        total = 0
        for ahead, (reward, life_lost) in enumerate(steps[start:]):
            total += gamma**ahead * transform(reward)
            if life_lost and life_ends:
                return total
        hidden = truncated and gamma ** (len(steps) - start - 1) > 0.01 and gamma > 0
        return np.nan if hidden else total

    played = episode(rewards, "truncated" if truncated else "terminated", lost)
    facts = TrainingFacts(gamma=gamma, reward_clip=clip, life_loss_terminal=life_ends)
    expected = [plain(start) for start in range(len(steps))]
    np.testing.assert_allclose(realised_returns(played, facts), expected, atol=1e-9)


def test_a_cap_hides_459_steps_at_the_usual_gamma():
    assert hidden_tail_steps(0.99) == 459


def test_td_error_bootstraps_except_at_a_terminal_or_a_cap():
    facts, q = TrainingFacts(gamma=0.5, reward_clip=False), [[1, 0], [2, 6]]
    assert td_errors(episode([1, 5], q=q), facts).tolist() == [3, 3]
    np.testing.assert_equal(td_errors(episode([1, 5], "truncated", q=q), facts), [3, np.nan])


def test_a_stall_starts_where_states_begin_to_repeat():
    repeated = np.arange(2000) >= 300
    repeated[[50, 1000, 1001]] = True, False, False
    stalled = stalled_states(episode([0] * 2000, "truncated", repeated=repeated))
    assert stalled.tolist() == (np.arange(2000) >= 300).tolist()


@pytest.mark.parametrize(
    "played",
    [
        episode([0] * 2000, "truncated"),
        episode([1] * 2000, "truncated", repeated=[True] * 2000),
        episode([0] * 300 + [1], repeated=[True] * 301),
    ],
    ids=["exploring", "earning", "a short wait"],
)
def test_not_stalls(played):
    assert not stalled_states(played).any()


def test_cvar_splits_the_boundary_atom():
    head, masses = Head(kind="categorical", support=(-10, 0, 10)), np.float32([0.125, 0.375, 0.5])
    assert cvar(masses, head, 0.25) == -5
    assert cvar(masses, head, 1) == 3.75


def test_quantiles_are_sorted_first():
    head, quantiles = Head(kind="quantile", taus=midpoints(4)), np.float32([[4, 1, 3, 2]])
    assert cvar(quantiles, head, 0.5) == [1.5]
    np.testing.assert_allclose(summarise(quantiles, head), [[1.25**0.5, 1, 2, 4, 1]])


def test_human_normalised_score():
    assert human_normalised(-20.7, "pong") == 0
    assert human_normalised(30.5, "breakout") == 1
    assert human_normalised(1, "tetris") is None
