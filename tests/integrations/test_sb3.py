import runpy
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.logger import configure

import evalsvc
from evalsvc.integrations.background import MOST_WAITING
from evalsvc.integrations.sb3 import EvalCallback
from tests.live.support import scores_by_sb3
from tests.support import ROOT


class Arrivals(BaseCallback):
    steps = ()

    def _on_step(self):
        self.steps += (self.num_timesteps,)
        return True


def test_the_callback_logs_keeps_the_best_and_changes_no_training(db, tmp_path):
    def trained(callback):
        model = DQN("MlpPolicy", "CartPole-v1", seed=0, learning_rate=0.01, learning_starts=20)
        model.set_logger(configure(str(tmp_path), ["csv"]))
        return model.learn(240, callback=callback)

    plain, never = trained(None), StopTrainingOnRewardThreshold(1000)
    paths = {"log_path": tmp_path, "best_model_save_path": tmp_path, "db": db}
    arrivals = Arrivals()
    callback = EvalCallback(gym.make("CartPole-v1"), never, arrivals, eval_freq=80, **paths)
    model = trained(callback)
    assert all(map(torch.equal, plain.q_net.parameters(), model.q_net.parameters()))
    logged = pd.read_csv(tmp_path / "progress.csv").dropna(subset="eval/mean_reward")
    assert list(logged["time/total_timesteps"]) == [80, 160, 240]
    assert list(logged["eval/overestimation_gap"]) == pytest.approx(
        [r.gap.mean for r in callback.runs]
    )
    results = np.load(tmp_path / "evaluations.npz")["results"]
    best = scores_by_sb3(DQN.load(tmp_path / "best_model.zip"), gym.make("CartPole-v1"), 5)
    assert best == list(results[results.mean(axis=1).argmax()]) and never.n_calls >= 1
    assert arrivals.steps[0] > 80  # training went on meanwhile


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "200"])
    runpy.run_path(str(ROOT / "examples" / "train_with_callback.py"))
    assert sorted(evalsvc.runs(tags={"lr": 0.001}).train_steps) == [50, 100, 150, 200]
    assert (tmp_path / "best" / "best_model.zip").exists() and (tmp_path / "curves.pdf").exists()


def test_an_error_in_the_background_ends_training(db):
    model = DQN("MlpPolicy", "CartPole-v1", learning_starts=10**9, buffer_size=10)
    with pytest.raises(evalsvc.BadInput, match="Acrobot-v1 has 3"):
        model.learn(10**7, callback=EvalCallback("Acrobot-v1", eval_freq=10, workers=1, db=db))
    assert model.num_timesteps <= 10 * (MOST_WAITING + 1)
