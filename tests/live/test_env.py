import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import evalsvc
from evalsvc.live.env import atari_training, read_live_env


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1", "LunarLander-v3"])
def test_an_env_goes_by_its_id_only_while_it_is_as_registered(env_id):
    used = make_vec_env(env_id)
    used.reset(), used.step([0])
    assert read_live_env(used).factory is None
    assert read_live_env(gym.make(env_id, max_episode_steps=7)).factory is not None


def test_changed_envs_are_copied_or_refused():
    heavy = Monitor(gym.make("CartPole-v1"))
    heavy.unwrapped.gravity = 20
    assert read_live_env(heavy).factory().unwrapped.gravity == 20
    with pytest.raises(evalsvc.BadInput, match="VecFrameStack"):
        read_live_env(VecFrameStack(VecNormalize(make_vec_env("CartPole-v1")), 2))
    pong = VecFrameStack(make_atari_env("PongNoFrameskip-v4", wrapper_kwargs={"noop_max": 7}), 4)
    assert (read_live_env(pong).rules["noop_max"], atari_training(pong)["reward_clip"]) == (
        7,
        "sign",
    )


def test_frames_are_stacked_as_sb3_stacks_them():
    theirs = VecFrameStack(make_vec_env("CartPole-v1", seed=5), 3)
    ours = read_live_env(theirs).factory()
    assert ours.observation_space.shape == theirs.observation_space.shape
    np.testing.assert_array_equal(ours.reset(seed=5)[0], theirs.reset()[0])
    for action in (0, 1, 1, 0):
        np.testing.assert_array_equal(ours.step(action)[0], theirs.step([action])[0][0])
