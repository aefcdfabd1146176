import numpy as np
import pytest
import torch
from evalsvc_trainer.dqn.priorities import Priorities
from evalsvc_trainer.dqn.replay import Layout, ReplayBuffer
from hypothesis import given
from hypothesis import strategies as st

from evalsvc.spec.network import Observation

GAMMA = 0.9


def fill(replay, rng, count):
    """Play made-up games with lost lives, ends and truncations. Returns every step, kept whole."""
    games, stack = replay.layout.games, replay.layout.stack
    current = rng.random((games, 1, 2), np.float32).repeat(stack, axis=1)
    replay.start(current)
    log = []
    while len(log) < count:
        turns = (len(log) + np.arange(rng.integers(1, games + 1))) % games
        steps = []
        for game in turns:
            after = np.concatenate([current[game, 1:], rng.random((1, 2), np.float32)])
            terminal, restarted = rng.random(2) < 0.25
            steps.append(
                {"before": current[game].copy(), "after": after, "action": rng.integers(5)}
                | {"reward": rng.normal(), "terminal": terminal, "restarted": restarted}
            )
            current[game] = rng.random(2, np.float32) if restarted else after
        columns = ("action", "reward", "terminal", "restarted")
        replay.add(
            **{name: np.array([step[name] for step in steps]) for name in columns},
            last_observations=dict(enumerate(step["after"] for step in steps)),
            next_observations=current[turns],
        )
        log += steps
    return log


def slow_n_step(log, first, games, n_step):
    reward = 0.0
    for taken, step in enumerate(log[first::games][:n_step], start=1):
        reward += GAMMA ** (taken - 1) * step["reward"]
        if step["terminal"]:
            return reward, 0.0, None
        if step["restarted"] or taken == n_step:
            return reward, GAMMA**taken, step["after"]
    raise AssertionError("this step's return is not known yet")


@given(
    seed=st.integers(0, 2**32),
    games=st.integers(1, 3),
    stack=st.sampled_from([1, 2, 4]),
    n_step=st.integers(1, 4),
    size=st.integers(1, 40),
    count=st.integers(12, 120),
)
def test_stacks_and_n_step_returns_match_a_loop(seed, games, stack, n_step, size, count):
    observation = Observation(shape=(stack, 2), dtype="float32")
    layout = Layout(
        observation=observation, stack=stack, size=size, games=games, n_step=n_step, gamma=GAMMA
    )
    replay = ReplayBuffer(layout, torch.device("cpu"))
    log = fill(replay, np.random.default_rng(seed), count)
    ready = replay.ready()
    assert len(ready) == min(size, len(log) - (n_step - 1) * games)

    found = replay.transitions(replay.slots(ready))
    for row, step in enumerate(ready):
        reward, discount, after = slow_n_step(log, step, games, n_step)
        np.testing.assert_array_equal(found.observation[row], log[step]["before"])
        assert found.action[row] == log[step]["action"]
        assert found.reward[row] == pytest.approx(reward, abs=1e-5)
        assert found.discount[row] == pytest.approx(discount)
        if after is not None:
            np.testing.assert_array_equal(found.next_observation[row], after)
    assert set(replay.sample(np.random.default_rng(0), 40, 50).ravel()) == set(replay.slots(ready))


def test_a_million_atari_steps_take_under_seven_and_a_half_gigabytes():
    observation = Observation(shape=(4, 84, 84), dtype="uint8")
    layout = Layout(observation=observation, stack=4, size=10**6, games=8, n_step=3, gamma=GAMMA)
    state = ReplayBuffer(layout, torch.device("meta"))
    used = state._frames.nbytes + state._steps.nbytes + Priorities(layout.capacity, 0.5).sums.nbytes
    assert 7.0e9 < used < 7.5e9


@given(
    errors=st.lists(st.floats(1e-3, 1e3) | st.none(), min_size=1, max_size=40).filter(any),
    alpha=st.floats(0, 1),
    beta=st.floats(0, 1),
)
def test_priorities_sample_and_weigh_as_the_paper_says(errors, alpha, beta):
    priorities = Priorities(len(errors), alpha)
    everything = np.arange(len(errors))
    priorities.admit(everything)
    priorities.update(everything, np.array([error or 1 for error in errors]))
    priorities.evict(everything[[error is None for error in errors]])
    mass = np.array([error**alpha if error else 0 for error in errors])
    chance = mass / mass.sum()

    slots = priorities.sample(np.random.default_rng(0), 2, 500)
    for batch, weights in zip(slots, priorities.weights(slots, beta), strict=True):
        counts = np.bincount(batch, minlength=len(errors))
        assert np.abs(counts - 500 * chance).max() <= 2  # stratified draws are that even
        assert not counts[chance == 0].any()
        slow = [(np.count_nonzero(mass) * chance[slot]) ** -beta for slot in batch]
        np.testing.assert_allclose(weights, np.array(slow) / max(slow))


def test_new_transitions_get_the_highest_priority_seen():
    priorities = Priorities(3, alpha=0.5)
    priorities.update(np.array([0, 1]), np.array([9.0, 1.0]))
    priorities.admit(np.array([2]))
    np.testing.assert_allclose(priorities.weights(np.array([[0, 1, 2]]), 1), [[1 / 3, 1, 1 / 3]])
