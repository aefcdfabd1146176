"""Files that Stable-Baselines3, sb3-contrib and Tianshou save here give those libraries' own Q."""

import collections
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn

from evalsvc.envs.make import make_game
from evalsvc.evaluation.reading import protocol_and_env
from evalsvc.spec.options import EvaluateOptions
from tests.checkpoints.image_envs import Picture
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_q,
    mlp,
    read,
    refusal,
    saved,
    standard,
)

ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
BREAKOUT = "BreakoutNoFrameskip-v4"


def sb3_q(model, observations):
    tensor, _ = model.policy.obs_to_tensor(observations)
    return model.q_net(tensor) if isinstance(model, DQN) else model.quantile_net(tensor).mean(1)


def save_sb3(tmp_path, kind, env, policy="MlpPolicy", name="model", **policy_kwargs):
    model = kind(policy, env, buffer_size=8, gamma=0.97, seed=5, policy_kwargs=policy_kwargs)
    model.save(tmp_path / name)
    return model, tmp_path / f"{name}.zip"


def write_zoo(tmp_path, env, args=None, **config):
    """As RL Zoo writes it: ordered dicts, with their Python tags."""
    folder = tmp_path / env.replace("/", "-")
    folder.mkdir(exist_ok=True)
    for name, table in (("args", {"env": env, "env_kwargs": args}), ("config", config)):
        (folder / f"{name}.yml").write_text(yaml.dump(collections.OrderedDict(table)))
    return folder


@pytest.mark.parametrize("kind", [DQN, QRDQN])
@pytest.mark.parametrize(
    "settings", [{}, {"activation_fn": nn.Tanh, "net_arch": [9, 9, 9]}, {"net_arch": []}]
)
def test_sb3_mlp(tmp_path, kind, settings):
    model, path = save_sb3(tmp_path, kind, CARTPOLE, **settings)
    assert "--env" in refusal(read, path)
    agent = read(path, env=CARTPOLE)
    assert_q(agent, STATES, sb3_q(model, STATES))
    assert (agent.training.gamma, agent.checkpoint.train_seed) == (0.97, 5)
    assert agent.play.epsilon is None  # SB3's stored exploration rate changes nothing
    assert "has 2 actions" in refusal(read, path, env="Acrobot-v1")
    assert "describes its own" in refusal(read, path, {"activation": "selu"}, env=CARTPOLE)


@pytest.mark.parametrize("kind", [DQN, QRDQN])
def test_an_sb3_policy_saved_alone_keeps_its_activation(tmp_path, kind):
    model, _ = save_sb3(tmp_path, kind, CARTPOLE, activation_fn=nn.Tanh)
    for part in (model.policy, model.q_net if kind is DQN else model.quantile_net):
        part.save(tmp_path / "policy.pkl")
        assert_q(standard(tmp_path / "policy.pkl"), STATES, sb3_q(model, STATES))


def test_an_activation_that_evalsvc_lacks_is_never_replaced(tmp_path):
    model, path = save_sb3(tmp_path, DQN, CARTPOLE, activation_fn=nn.Mish)
    assert "Mish" in refusal(read, path, env=CARTPOLE)
    assert "Mish" in refusal(standard, path)
    agent = read(path, env=CARTPOLE, model=lambda: mlp(4, 64, 64, 2, activation=nn.Mish))
    assert_q(agent, STATES, sb3_q(model, STATES))


def test_sb3_habits(tmp_path):
    DQN("MlpPolicy", CARTPOLE, buffer_size=8).save(tmp_path / "model", exclude=["gamma"])
    assert read(tmp_path / "model.zip", env=CARTPOLE).training.gamma is None
    assert "Did you mean" in refusal(read, tmp_path / "model")


def test_sb3_discrete_states(tmp_path):
    model, path = save_sb3(tmp_path, DQN, "FrozenLake-v1")
    assert_q(read(path, env="FrozenLake-v1"), np.arange(16), sb3_q(model, np.arange(16)))


@pytest.mark.parametrize("policy", ["CnnPolicy", "MlpPolicy"])
@pytest.mark.parametrize("normalise", [True, False])
def test_sb3_transposes_other_images(tmp_path, policy, normalise):
    model, path = save_sb3(tmp_path, DQN, Picture(), policy, normalize_images=normalise)
    pictures = np.random.default_rng(0).integers(
        0, 256 if normalise else 3, (2, 40, 44, 3), np.uint8
    )
    assert_q(read(path, env_factory=Picture), pictures, sb3_q(model, pictures), env_factory=Picture)


@pytest.mark.parametrize(
    ("kind", "game", "seed", "settings"),
    [
        (DQN, BREAKOUT, 0, {}),
        (QRDQN, "SpaceInvadersNoFrameskip-v4", 3, {"n_quantiles": 5, "net_arch": [7]}),
        (DQN, "FreewayNoFrameskip-v4", 1, {"activation_fn": nn.Tanh, "net_arch": [7]}),
    ],
)
def test_sb3_atari_sees_its_own_pixels(tmp_path, kind, game, seed, settings):
    env = VecFrameStack(DummyVecEnv([lambda: AtariWrapper(gym.make(game))]), 4)
    small = {"features_extractor_kwargs": {"features_dim": 16}}
    model, path = save_sb3(tmp_path, kind, env, "CnnPolicy", game, **small, **settings)
    write_zoo(tmp_path, game, env_wrapper=[ATARI_WRAPPER], frame_stack=4)
    agent = read(path)
    assert agent.training.model_dump() == {
        "gamma": 0.97,
        "reward_clip": "sign",
        "life_loss_terminal": True,
    }
    ours = make_game(protocol_and_env(agent, EvaluateOptions())[0])
    ours.reset(seed)
    env.seed(seed)
    theirs, lives_lost, sample = env.reset(), 0, []
    for step, action in enumerate(np.random.default_rng(0).integers(0, agent.actions, 400)):
        np.testing.assert_array_equal(ours.observation, theirs[0].transpose(2, 0, 1))
        sample += [theirs[0].copy()] * (step % 50 == 0)
        _, over, _, life_lost = ours.step(action)
        theirs, _, done, info = env.step([action])
        assert done[0] == (over or life_lost)
        lives_lost += life_lost
        if over:
            assert info[0]["lives"] == 0
            break
    assert lives_lost or "Freeway" in game
    assert_q(agent, np.array(sample).transpose(0, 3, 1, 2), sb3_q(model, np.array(sample)))


def test_the_zoo_folder_names_the_env_and_rewards_are_raw_outside_atari(tmp_path):
    _, path = save_sb3(tmp_path, DQN, "LunarLander-v3", name="best_model")
    assert read(path, env="LunarLander-v3").training.reward_clip is False  # not Atari
    write_zoo(tmp_path, "LunarLander-v2", policy_kwargs="dict(net_arch=[64, 64])")
    agent = read(path)
    assert (agent.play.env, agent.training.reward_clip) == ("LunarLander-v3", False)


def test_a_retired_id_is_not_played_under_other_rules_unasked(tmp_path):
    _, path = save_sb3(tmp_path, DQN, "FrozenLake-v1", name="best_model")
    write_zoo(tmp_path, "FrozenLake-v0")
    assert "add --env FrozenLake-v1" in refusal(read, path)
    assert read(path, env="FrozenLake-v1").actions == 4


@pytest.mark.parametrize(
    ("args", "config", "named"),
    [
        (None, {"frame_stack": 2}, "frame_stack"),
        (None, {"env_wrapper": [{"my.Wrapper": {"k": 1}}]}, "my.Wrapper"),
        (None, {"vec_env_wrapper": "my.VecWrapper"}, "my.VecWrapper"),
        ({"sutton_barto_reward": True}, {}, "sutton_barto_reward"),
    ],
)
def test_other_wrappers_need_a_factory(tmp_path, args, config, named):
    _, path = save_sb3(tmp_path, DQN, CARTPOLE, name=CARTPOLE)
    write_zoo(tmp_path, CARTPOLE, args, **config)
    assert named in refusal(read, path, env=CARTPOLE)
    assert read(path, env_factory=lambda: gym.make(CARTPOLE)).actions == 2


@pytest.mark.parametrize("place", ["zoo", "beside", "callback"])
def test_vecnormalize_is_applied(tmp_path, place):
    env = VecNormalize(make_vec_env(CARTPOLE, seed=0), clip_obs=3, norm_reward=place == "zoo")
    env.reset()
    for step in range(30):
        env.step([step % 2])
    model, path = save_sb3(tmp_path, DQN, env, name="run_500_steps")
    if place == "zoo":
        folder = write_zoo(tmp_path, CARTPOLE, normalize=True)
        assert "vecnormalize.pkl is missing" in refusal(read, path)
        env.save(folder / "vecnormalize.pkl")
    else:
        env.save(
            tmp_path
            / ("vec_normalize.pkl" if place == "beside" else "run_vecnormalize_500_steps.pkl")
        )
    agent = read(path, env=CARTPOLE)
    assert_q(agent, STATES / 9, sb3_q(model, env.normalize_obs(STATES / 9)))
    assert agent.training.gamma == (None if place == "zoo" else 0.97)


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.net = nn.Sequential(*mlp(4, 5, 6), nn.ReLU())

    def forward(self, x):
        return self.net(x)


def test_a_custom_extractor_does_not_describe_itself(tmp_path):
    model, path = save_sb3(tmp_path, DQN, CARTPOLE, features_extractor_class=Extractor)
    assert "--assume standard" in refusal(read, path, env=CARTPOLE)
    assert_q(standard(path), STATES, sb3_q(model, STATES))


def test_a_replay_buffer_is_named(tmp_path):
    DQN("MlpPolicy", CARTPOLE, buffer_size=8).save_replay_buffer(tmp_path / "memory")
    assert "replay buffer" in refusal(read, tmp_path / "memory.pkl")


def tianshou_algorithm(kind, atari):
    pytest.importorskip("tianshou", reason="`make setup` installs Tianshou")
    from tianshou.algorithm import DQN, IQN, QRDQN, RainbowDQN
    from tianshou.algorithm.modelfree import c51, dqn, iqn, qrdqn
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.env.atari import atari_network as nets
    from tianshou.utils.net.common import Net
    from tianshou.utils.net.discrete import ImplicitQuantileNetwork, NoisyLinear

    actions = 6 if atari else 2
    screen = {"c": 4, "h": 84, "w": 84, "action_shape": [actions]}
    space = {"action_space": gym.spaces.Discrete(actions)}
    common = {"optim": AdamOptimizerFactory(), "target_update_freq": 9}

    def net(outputs=actions, **more):
        return Net(state_shape=4, action_shape=outputs, hidden_sizes=[64, 64], **more)

    if kind.endswith("dqn") and kind != "qrdqn":
        streams = ({"hidden_sizes": [64]}, {"hidden_sizes": [64]}) if kind != "dqn" else None
        model = nets.DQNet(**screen) if atari else net(dueling_param=streams)
        return DQN(policy=dqn.DiscreteQLearningPolicy(model=model, **space), **common)
    if kind == "qrdqn":
        model = nets.QRDQNet(**screen, num_quantiles=7) if atari else net(num_atoms=7)
        return QRDQN(policy=qrdqn.QRDQNPolicy(model=model, **space), num_quantiles=7, **common)
    if kind == "rainbow":
        streams = ({"linear_layer": NoisyLinear}, {"linear_layer": NoisyLinear})
        model = (
            nets.RainbowNet(**screen)
            if atari
            else net(softmax=True, num_atoms=51, dueling_param=streams)
        )
        return RainbowDQN(policy=c51.C51Policy(model=model, **space, v_min=-3), **common)
    features = (
        nets.DQNet(**screen, features_only=True) if atari else net(64 if kind == "iqn" else 0)
    )
    model = ImplicitQuantileNetwork(
        preprocess_net=features, action_shape=actions, hidden_sizes=[64]
    )
    return IQN(policy=iqn.IQNPolicy(model=model, **space), **common)


def tianshou_q(policy, observations):
    from tianshou.data import Batch

    midpoints = ((torch.arange(32) + 0.5) / 32).expand(len(observations), -1)
    with mock.patch("torch.rand", return_value=midpoints):  # IQN draws its taus
        logits = policy.eval()(Batch(obs=observations, info={})).logits
    return policy.compute_q_value(logits, None)


@pytest.mark.parametrize("kind", ["dqn", "dueling dqn", "qrdqn", "rainbow", "iqn", "iqn with relu"])
def test_tianshou(tmp_path, kind):
    algorithm = tianshou_algorithm(kind, atari=False)
    for tensor in algorithm.model_old.parameters():
        tensor.data.normal_()
    q = tianshou_q(algorithm.policy, STATES)
    assert_q(standard(saved(tmp_path, algorithm.state_dict())), STATES, q)
    alone = saved(tmp_path, algorithm.policy.state_dict())
    if kind == "qrdqn":  # its taus belong to the algorithm
        assert 'head = "quantile"' in refusal(standard, alone)
    else:
        assert_q(standard(alone), STATES, q)


@pytest.mark.parametrize("kind", ["dqn", "qrdqn", "rainbow", "iqn"])
def test_tianshou_atari(tmp_path, kind):
    algorithm = tianshou_algorithm(kind, atari=True)
    path = saved(tmp_path, algorithm.state_dict())
    assert_q(standard(path, PONG), SCREENS, tianshou_q(algorithm.policy, SCREENS / 255))
    dim = SCREENS // 64  # keeps an untrained network's outputs small
    assert_q(read(path, env=PONG, assume="tianshou"), dim, tianshou_q(algorithm.policy, dim))
