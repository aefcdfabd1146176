import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv, WarpFrame
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import evalsvc
from evalsvc.envs.open_env import step_limit
from evalsvc.envs.protocols import resolve_protocol
from evalsvc.live.env import atari_training, read_live_env
from evalsvc.live.model import with_live_env
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings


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


class InAnotherProcess:
    """As much of `SubprocVecEnv` as evalsvc uses."""

    env_is_wrapped = None

    def __init__(self, env):
        self.env_method = lambda name, indices: [env.get_wrapper_attr(name)()]
        self.get_attr = lambda name, _: [pickle.loads(pickle.dumps(env.get_wrapper_attr(name)))]


@pytest.mark.parametrize(
    ("env_id", "around"),
    [
        ("LunarLander-v3", Monitor),
        ("LunarLander-v3", InAnotherProcess),
        ("CartPole-v1", InAnotherProcess),
    ],
)
def test_a_setting_that_the_copy_would_lack_is_refused(env_id, around):
    (env := gym.make(env_id)).reset(seed=3)
    while not env.step(0)[2]:
        pass
    assert read_live_env(around(env)).factory is None
    env.unwrapped.gravity /= 2
    with pytest.raises(evalsvc.BadInput, match="gravity"):
        read_live_env(around(env))


class Shop(CartPoleEnv):
    demand = 1

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(tax=0)


@pytest.mark.parametrize(
    "change",
    ["env.unwrapped.demand = 2", "env.unwrapped.config.tax = 2", "env._max_episode_steps = 7"],
)
def test_any_change_by_hand_is_copied(monkeypatch, change):
    monkeypatch.setitem(gym.registry, "Shop-v0", EnvSpec("Shop-v0", Shop, max_episode_steps=9))
    env = gym.make("Shop-v0")
    assert read_live_env(env).factory is None
    exec(change)
    assert eval(change.replace("=", "=="), {"env": read_live_env(env).factory()})
    if "steps" in change:
        assert read_live_env(InAnotherProcess(env)).factory().spec.max_episode_steps == 7
    else:
        with pytest.raises(evalsvc.BadInput, match=change.split()[0].split(".")[2]):
            read_live_env(InAnotherProcess(env))


class PickledShop(Shop, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)


def test_a_config_that_ezpickle_would_lose_is_refused():
    read_live_env(env := PickledShop())
    env.config.tax = 2
    with pytest.raises(evalsvc.BadInput, match="config"):
        read_live_env(env)


class Errands(PickledShop):
    def __init__(self):
        super().__init__()
        self.goal, self.fees, self.history = None, {}, []

    def step(self, action):
        seen, reward, ended, *rest = super().step(action)
        self.history += [reward] * ended
        return seen, reward + (self.goal or 0) + sum(self.fees.values()), ended, *rest


@pytest.mark.parametrize(("name", "value"), [("goal", 2), ("fees", {"card": 2})])
def test_a_setting_that_began_empty_is_refused_and_a_history_is_not(name, value):
    (env := Errands()).reset(seed=0)
    while not env.step(0)[2]:
        pass
    read_live_env(env)
    setattr(env, name, value)
    with pytest.raises(evalsvc.BadInput, match=name):
        read_live_env(env)


def test_a_time_limit_does_not_hide_a_tighter_one():
    env = TimeLimit(gym.make("CartPole-v1", max_episode_steps=7), 500)
    assert step_limit(read_live_env(env).factory()) == 7
    with pytest.raises(evalsvc.BadInput, match="TimeLimit"):
        read_live_env(InAnotherProcess(env))


def test_a_hand_built_atari_stack_is_played_as_built():
    env = WarpFrame(MaxAndSkipEnv(gym.make("PongNoFrameskip-v4")))
    assert read_live_env(env).rules["serve"] == atari_training(env)["serve"] == "none"
    with pytest.raises(evalsvc.BadInput, match="TimeLimit"):  # It counts steps, and not frames.
        read_live_env(TimeLimit(env, 100))


@pytest.mark.parametrize("key", ["mode", "difficulty"])
def test_an_atari_variant_is_not_played_as_the_plain_game(monkeypatch, key):
    with pytest.raises(evalsvc.BadInput, match=key):
        read_live_env(make_atari_env("PongNoFrameskip-v4", env_kwargs={key: 1}))
    stock = gym.spec("PongNoFrameskip-v4")
    variant = EnvSpec("Variant-v0", stock.entry_point, kwargs=stock.kwargs | {key: 1})
    monkeypatch.setitem(gym.registry, variant.id, variant)
    with pytest.raises(evalsvc.BadInput, match=key):
        resolve_protocol(PlaySettings(env=variant.id), Pixels())


def test_an_atari_game_keeps_its_cap_on_frames():
    env = make_atari_env("PongNoFrameskip-v4", env_kwargs={"max_num_frames_per_episode": 5000})
    assert read_live_env(env).rules["max_frames"] == 5000


def test_a_factory_beside_a_live_environment_is_not_dropped():
    with pytest.raises(evalsvc.BadInput, match="Leave one out"):
        with_live_env(None, {"env": gym.make("CartPole-v1"), "env_factory": Shop})
