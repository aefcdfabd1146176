import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import AtariWrapper

import evalsvc.envs.registry  # noqa: F401
from evalsvc.envs.open_env import open_env
from evalsvc.system.errors import BadInput
from tests.evaluation.corridor import LIFE_STEPS, LIVES, REWARD, Corridor

INVADERS = "SpaceInvadersNoFrameskip-v4"


def score(env):
    env.reset(seed=1)
    generator, total, over = np.random.default_rng(0), 0.0, False
    while not over:
        _, reward, terminated, truncated, _ = env.step(generator.integers(env.action_space.n))
        total, over = total + reward, terminated or truncated
    return total


def test_training_wrappers_hide_neither_the_points_nor_the_later_lives():
    counted = gym.wrappers.RecordEpisodeStatistics(gym.make(INVADERS))
    assert [score(open_env(lambda: AtariWrapper(counted)))] == list(counted.return_queue)
    assert counted.return_queue[0] > 30


def test_gymnasiums_own_life_loss_flag_and_a_clip_of_any_name_are_seen_through():
    def preprocessed(**options):
        return gym.wrappers.AtariPreprocessing(gym.make(INVADERS), **options)

    def for_training():
        return gym.wrappers.TransformReward(preprocessed(terminal_on_life_loss=True), np.sign)

    assert score(open_env(for_training)) == score(preprocessed())


def test_a_wrapper_that_starts_a_new_game_at_a_lost_life_is_named():
    class OneLife(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, info["lives"] < 3, truncated, info

    with pytest.raises(BadInput, match="OneLife"):
        score(open_env(lambda: OneLife(gym.make(INVADERS))))


def test_outside_atari_only_a_rescaled_reward_is_undone():
    def tripled():
        return gym.wrappers.TransformReward(Corridor(), lambda reward: 3 * reward)

    for factory in (
        tripled,
        lambda: gym.wrappers.NormalizeReward(tripled()),
        lambda: gym.wrappers.ClipReward(gym.wrappers.NormalizeReward(tripled()), -1, 1),
    ):
        assert score(open_env(factory)) == 3 * REWARD * LIFE_STEPS * LIVES
