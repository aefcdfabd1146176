import itertools

import gymnasium as gym
import numpy as np
import pytest

from evalsvc.envs import small_tasks

small_tasks.register()


def test_cartpole_without_velocities_is_the_stock_game_half_seen():
    ours, stock = gym.make("evalsvc/CartPoleNoVelocity-v0"), gym.make("CartPole-v1")
    np.testing.assert_array_equal(ours.reset(seed=3)[0], stock.reset(seed=3)[0][[0, 2]])
    over = False
    while not over:
        (seen, *outcome), (whole, *expected) = ours.step(1), stock.step(1)
        assert (seen.tolist(), outcome) == (whole[[0, 2]].tolist(), expected)
        over = outcome[1]
    assert ours.spec.max_episode_steps == stock.spec.max_episode_steps


def test_one_path_through_the_deep_sea_pays_whatever_the_seed():
    env, scores = gym.make("evalsvc/DeepSea-v0", size=5), {}
    for seed, path in enumerate(itertools.product((0, 1), repeat=5)):
        env.reset(seed=seed)
        steps = [env.step(action) for action in path]
        assert [step[2] for step in steps] == [False] * 4 + [True]
        scores[path] = sum(step[1] for step in steps)
    *rest, best = sorted(scores, key=scores.get)
    assert (scores[best], scores[rest[-1]]) == pytest.approx((0.99, 0))
    assert set(best) == {0, 1}
