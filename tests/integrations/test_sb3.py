import random
import runpy
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import evalsvc
from evalsvc.integrations.sb3 import EvalCallback
from evalsvc.live.env import atari_training, read_live_env
from tests.support import ROOT


def scores_by_sb3(model, env, seeds, scale=lambda seen: seen):
    scores = []
    for seed in seeds:
        seen, score, over = env.reset(seed=seed)[0], 0, False
        while not over:
            seen, reward, *ends, _ = env.step(model.predict(scale(seen), deterministic=True)[0])
            score, over = score + reward, any(ends)
        scores.append(score)
    return scores


def random_state():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


def test_a_live_model_plays_its_own_wrapped_env_and_is_left_alone(db, tmp_path):
    def make():
        env = gym.make("CartPole-v1")
        return gym.wrappers.TransformObservation(env, lambda seen: -seen, env.observation_space)

    env = VecNormalize(make_vec_env(make, monitor_dir=str(tmp_path)), norm_reward=False)
    model = DQN("MlpPolicy", env, seed=1, learning_starts=50).learn(150)
    model.policy.set_training_mode(True)
    before = random_state()
    run = evalsvc.evaluate(model, episodes=4, workers=1, db=db)
    assert random_state() == before and model.policy.training
    assert run.checkpoint.train_steps == model.num_timesteps
    assert list(run.episodes_df().score) == scores_by_sb3(
        model, make(), range(4), env.normalize_obs
    )
    states = run.states_df(observations=True)
    scaled = torch.tensor(env.normalize_obs(np.stack(states.observation)), dtype=torch.float32)
    np.testing.assert_allclose(np.stack(states.q), model.q_net(scaled).detach(), atol=1e-5)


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
        read_live_env(VecFrameStack(make_vec_env("CartPole-v1"), 2))
    pong = VecFrameStack(make_atari_env("PongNoFrameskip-v4", wrapper_kwargs={"noop_max": 7}), 4)
    assert (read_live_env(pong).rules["noop_max"], atari_training(pong)["reward_clip"]) == (
        7,
        "sign",
    )


def test_the_callback_logs_keeps_the_best_and_changes_no_training(db, tmp_path):
    def trained(callback):
        model = DQN("MlpPolicy", "CartPole-v1", seed=0, learning_rate=0.01, learning_starts=20)
        model.set_logger(configure(str(tmp_path), ["csv"]))
        return model.learn(240, callback=callback)

    plain, never = trained(None), StopTrainingOnRewardThreshold(1000)
    paths = {"log_path": tmp_path, "best_model_save_path": tmp_path, "db": db}
    callback = EvalCallback(gym.make("CartPole-v1"), never, eval_freq=80, **paths)
    model = trained(callback)
    assert all(map(torch.equal, plain.q_net.parameters(), model.q_net.parameters()))
    logged = pd.read_csv(tmp_path / "progress.csv").dropna(subset="eval/mean_reward")
    assert list(logged["time/total_timesteps"]) == [80, 160, 240]
    assert list(logged["eval/overestimation_gap"]) == pytest.approx(
        [r.gap.mean for r in callback.runs]
    )
    results = np.load(tmp_path / "evaluations.npz")["results"]
    best = scores_by_sb3(DQN.load(tmp_path / "best_model.zip"), gym.make("CartPole-v1"), range(5))
    assert best == list(results[results.mean(axis=1).argmax()]) and never.n_calls >= 1


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "200"])
    runpy.run_path(str(ROOT / "examples" / "train_with_callback.py"))
    assert sorted(evalsvc.runs(tags={"lr": 0.001}).train_steps) == [50, 100, 150, 200]
    assert (tmp_path / "best" / "best_model.zip").exists() and (tmp_path / "curves.pdf").exists()
