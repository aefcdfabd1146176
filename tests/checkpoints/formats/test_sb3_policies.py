"""Policies that Stable-Baselines3 and sb3-contrib save, against those libraries' predictions."""

import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS, TRPO, MaskablePPO, RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from tests.checkpoints.kit import (
    CARTPOLE,
    SCREENS,
    STATES,
    assert_outputs,
    outputs_along,
    read,
    refusal,
    saved,
)
from tests.support import SHARED

SHORT = {"n_steps": 8, "batch_size": 8, "device": "cpu", "seed": 0}
PONG = "PongNoFrameskip-v4"


def zipped(tmp_path, model):
    """With every weight moved, so that biases count and the policy is far from uniform."""
    with torch.no_grad():
        for weight in model.policy.parameters():
            weight += torch.randn_like(weight) / weight[0].numel() ** 0.5 / (1 + (weight.ndim == 1))
    model.save(tmp_path / "model.zip")
    return tmp_path / "model.zip"


def predictions(policy, observations):
    x = torch.tensor(observations)
    return {
        "policy": policy.get_distribution(x).distribution.probs,
        "value": policy.predict_values(x),
    }


@pytest.mark.parametrize(
    ("algorithm", "name", "settings"),
    [
        (PPO, "ppo", {}),
        (PPO, "ppo", {"net_arch": [], "share_features_extractor": False}),
        (PPO, "ppo", {"net_arch": {"pi": [5], "vf": [6, 7]}, "activation_fn": nn.PReLU}),
        (A2C, "a2c", {"net_arch": {"pi": [], "vf": [4, 4]}, "activation_fn": nn.ELU}),
        (TRPO, "trpo", {"activation_fn": nn.ReLU}),
    ],
)
def test_an_mlp_policy(tmp_path, algorithm, name, settings):
    model = algorithm("MlpPolicy", CARTPOLE, gamma=0.9, policy_kwargs=settings, seed=0)
    agent = read(zipped(tmp_path, model), env=CARTPOLE)
    assert (agent.checkpoint.algorithm, agent.training.gamma) == (name, 0.9)
    assert_outputs(outputs_along(agent, STATES), **predictions(model.policy, STATES))


def test_a_policy_saved_alone_or_as_a_state_dict(tmp_path):
    policy = PPO("MlpPolicy", CARTPOLE, seed=0).policy
    policy.save(tmp_path / "policy.pt")
    bare = saved(tmp_path, policy.state_dict())
    assert "tanh as often as ReLU" in refusal(read, bare, env=CARTPOLE, assume="standard")
    for path, assume in ((tmp_path / "policy.pt", "standard"), (bare, "sb3")):
        agent = read(path, env=CARTPOLE, assume=assume)
        assert_outputs(outputs_along(agent, STATES), **predictions(policy, STATES))


def test_the_shared_layers_of_versions_before_1_8(tmp_path):
    model = PPO("MlpPolicy", CARTPOLE, policy_kwargs={"net_arch": [3]}, seed=0)
    path, shared = zipped(tmp_path, model), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    older = {f"mlp_extractor.shared_net.{k}": x for k, x in shared.state_dict().items()}
    torch.save(older | model.policy.state_dict(), weights := io.BytesIO())
    with zipfile.ZipFile(path) as new, zipfile.ZipFile(tmp_path / "old.zip", "w") as old:
        old.writestr("data", new.read("data"))
        old.writestr("policy.pth", weights.getvalue())
    expected = predictions(model.policy, shared(torch.tensor(STATES)).detach().numpy())
    assert_outputs(outputs_along(read(tmp_path / "old.zip", env=CARTPOLE), STATES), **expected)


@pytest.mark.parametrize("share", [True, False])
def test_a_cnn_policy(tmp_path, share):
    settings = {"share_features_extractor": share, "features_extractor_kwargs": {"features_dim": 8}}
    env = VecFrameStack(make_atari_env(PONG), 4)
    model = PPO("CnnPolicy", env, policy_kwargs=settings | {"net_arch": [5]}, **SHORT)
    agent = read(zipped(tmp_path, model), env=PONG)
    assert len(agent.body.network.torso) == 4 * share
    assert_outputs(outputs_along(agent, SCREENS), **predictions(model.policy, SCREENS))


@pytest.mark.parametrize(
    "settings",
    [
        {"n_lstm_layers": 2},
        {"shared_lstm": True, "enable_critic_lstm": False, "net_arch": []},
        {"enable_critic_lstm": False, "lstm_kwargs": {"bias": False}},
    ],
)
def test_recurrent_ppo(tmp_path, settings):
    settings = {"lstm_hidden_size": 5} | settings
    model = RecurrentPPO("MlpLstmPolicy", CARTPOLE, policy_kwargs=settings, **SHORT)
    agent, policy, rows = read(zipped(tmp_path, model), env=CARTPOLE), model.policy, []
    zeros = (torch.zeros(policy.lstm_hidden_state_shape),) * 2
    memory, begun = RNNStates(zeros, zeros), torch.zeros(1)
    for x in torch.tensor(STATES)[:, None]:
        chances = policy.get_distribution(x, memory.pi, begun)[0].distribution.probs
        _, value, _, memory = policy(x, memory, begun)
        rows.append((chances, value))
    chances, values = map(torch.cat, zip(*rows, strict=True))
    assert_outputs(outputs_along(agent, STATES), policy=chances, value=values)


def test_maskable_ppo_plays_masked_unasked(tmp_path, warm):
    env = ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))
    model = MaskablePPO("MlpPolicy", env, **SHORT)
    prepared = prepare(zipped(tmp_path, model), EvaluateOptions(env="Taxi-v4", max_steps=9), *warm)
    for episode in episodes(prepared, range(4)):
        observation, _ = env.reset(seed=episode.seed)
        for chances, action in zip(episode.policy, episode.actions, strict=True):
            mask = env.action_masks()
            theirs = model.policy.get_distribution(torch.tensor([observation]), mask)
            assert_outputs({"policy": chances}, policy=theirs.distribution.probs[0])
            assert action == model.predict(observation, action_masks=mask, deterministic=True)[0]
            observation = env.step(int(action))[0]


@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_ars_has_no_critic(tmp_path, policy):
    model = ARS(policy, CARTPOLE, seed=0)
    found = outputs_along(read(zipped(tmp_path, model), env=CARTPOLE), STATES)
    assert_outputs(found, logits=model.policy.action_net(torch.tensor(STATES)))
    assert "value" not in found


@pytest.mark.parametrize("norm_obs", [True, False])
def test_vecnormalize_is_found_under_any_name_and_v_is_unscaled(tmp_path, norm_obs):
    env = VecNormalize(make_vec_env(CARTPOLE, seed=0), norm_obs=norm_obs, clip_reward=3)
    model = PPO("MlpPolicy", env, **SHORT, n_epochs=1).learn(32)
    path = zipped(tmp_path, model)
    assert "trained with VecNormalize" in refusal(read, path, env=CARTPOLE)
    env.save(tmp_path / "stats.pkl")
    agent = read(path, env=CARTPOLE)
    expected = predictions(model.policy, env.normalize_obs(STATES))
    expected["value"] = torch.tensor(env.unnormalize_reward(expected["value"].detach().numpy()))
    assert_outputs(outputs_along(agent, STATES), **expected)
    assert agent.training.reward_limit == pytest.approx(env.unnormalize_reward(3))


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_continuous_actions_are_refused_plainly(tmp_path, algorithm):
    algorithm("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [2]}).save(tmp_path / "m.zip")
    assert "actions are continuous" in refusal(read, tmp_path / "m.zip")


@pytest.mark.parametrize("number", range(4))
def test_agents_that_others_trained(warm, number):
    if not (folder := SHARED / "agents").exists():
        pytest.skip("needs the third-party agents in ../shared, which are not distributed")
    entry = json.loads((folder / "manifest.json").read_text())[number]
    reading = {"env": entry["env"], "assume": "standard"} if "drqn" in entry["file"] else {}
    prepared = prepare(folder / entry["file"], EvaluateOptions(**reading), *warm)
    reference, scale = entry["reference"], prepared.agent.body.network.head.reward_scale
    played = list(episodes(prepared, reference["seeds"]))
    assert [episode.score for episode in played] == pytest.approx(reference["returns"])
    for step in (0, 5):
        for name, wanted in reference[f"seed0_step{step}"].items():
            found = getattr(played[0], name)[step] / (scale if name == "value" else 1)
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)
