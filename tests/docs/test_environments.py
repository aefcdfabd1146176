"""The page on environments runs as written, and its scores are a plain Gymnasium loop's."""

import json
import shlex
import shutil

import gymnasium as gym
import pytest
import torch

from evalsvc.store.store import Store
from tests.docs.test_manual import commands
from tests.support import ROOT, run_cli


def plain_return(env, file, seed):
    weights, divisor = file["weights"], torch.tensor(file["network"]["observation"]["divisor"])

    def through(x, *layers):
        for layer in layers:
            x = (x.relu() if layer != "torso.0" else x) @ weights[f"{layer}.weight"].T
            x = x + weights[f"{layer}.bias"]
        return x

    (observation, _), total, over = env.reset(seed=seed), 0, False
    while not over:
        x = torch.tensor(gym.spaces.flatten(env.observation_space, observation)).float() / divisor
        advantage = through(x, "torso.0", "q_stream.0", "q_stream.1")
        advantage[~torch.tensor([*map(bool, env.unwrapped.action_masks())])] = -torch.inf
        observation, reward, _, over, info = env.step(int(advantage.argmax()))
        total += reward
    return total, info["backlog"]


def test_the_page_runs_as_written(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/warehouse", tmp_path / "warehouse")
    monkeypatch.chdir(tmp_path)
    printed = []
    for line in commands(ROOT / "docs/environments.md"):
        flags = ["--json"] * line.startswith("evalsvc evaluate")
        result = run_cli(*shlex.split(line)[1:], *flags)
        assert result.exit_code == 0, result.output
        printed.append(result.stdout)
    run = json.loads(printed[1])
    file, env = torch.load("runs/robot/step-00008000.pt"), gym.make("Warehouse-v0", demand=0.15)
    played = [(one["score"], one["info"]["backlog"]) for one in run["episodes"]]
    assert played == [plain_return(env, file, seed) for seed in range(30)]
    assert run["gap"]["mean"] == pytest.approx(0, abs=0.5)
    assert "is_success" in (tmp_path / "report.html").read_text()
    forbidden = "SELECT count(*) FROM states WHERE NOT mask[action + 1] OR mask IS NULL"
    assert Store(tmp_path / "evidence/evalsvc.duckdb").query(forbidden).rows == [(0,)]
    assert run_cli("verify", run["run_id"], "--env", "warehouse:Warehouse-v0").exit_code == 0
