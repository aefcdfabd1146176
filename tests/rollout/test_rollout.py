"""An episode is a pure function of weights, protocol and seed."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import evalsvc
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.networks.q_network import QNetwork
from evalsvc.rollout.local import LocalPool
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.hardware import library_versions
from evalsvc.spec.network import Head, midpoints
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from tests.support import random_checkpoint, random_weights, run_cli, save_checkpoint, small_network

QUANTILES = Head(kind="quantile", taus=midpoints(8))


def play(path, db, progress=None, served_provider=None, **settings):
    options = EvaluateOptions(db=db, no_cache=True, **settings)
    with LocalPool(options.workers or 2, progress, served_provider) as pool:
        return list(episodes(prepare(path, options, Store(db), pool), options.seeds))


def assert_identical(these, those):
    for this, that in zip(these, those, strict=True):
        for field in fields(this):
            np.testing.assert_array_equal(getattr(this, field.name), getattr(that, field.name))


@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_worker_count_changes_no_bit_on_atari(tmp_path, db, epsilon):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5", dueling=True)
    options = {"episodes": 6, "max_steps": 60, "epsilon": epsilon}
    one = play(path, db, workers=1, **options)
    assert len({episode.trace_sha256 for episode in one}) > 1
    for workers in (2, 5):
        assert_identical(one, play(path, db, workers=workers, **options))


def test_1_3_and_16_workers_keep_the_same_episodes_long_and_short(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt", head=QUANTILES, dueling=True, noisy=True)
    options = {"episodes": 150, "epsilon": 0.3, "noisy": True, "distributions": True}
    one = play(path, db, workers=1, **options)
    assert max(episode.steps for episode in one) > 3 * min(episode.steps for episode in one)
    for workers in (3, 16):
        assert_identical(one, play(path, db, workers=workers, **options))
    assert_identical(one[77:78], play(path, db, **options | {"episodes": 1, "seed": 77}))


def test_one_shared_fixed_batch_session_plays_the_same_episodes(tmp_path, db):
    """The GPU's arrangement, on the CPU provider."""
    path = random_checkpoint(tmp_path / "agent.pt", dueling=True)
    options = {"episodes": 150, "workers": 3, "device": "cpu"}
    assert_identical(play(path, db, **options), play(path, db, None, CPU_PROVIDER, **options))


def test_episodes_are_those_of_a_plain_torch_loop(tmp_path, db):
    weights = random_weights(small_network("LunarLander-v3"))
    path = save_checkpoint(tmp_path / "agent.pt", weights, "LunarLander-v3")
    network = QNetwork.from_weights(weights)
    for episode in play(path, db, episodes=70, seed=11, workers=1)[::23]:
        env, rewards, over = gym.make("LunarLander-v3"), [], False
        observation, _ = env.reset(seed=episode.seed)
        while not over:
            action = network(torch.tensor(observation)[None]).argmax().item()
            observation, reward, terminated, truncated, _ = env.step(action)
            rewards.append(reward)
            over = terminated or truncated
        assert episode.rewards.tolist() == rewards


def test_seeds_with_one_start_are_played_once_and_equal_stock_play(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt", "QbertNoFrameskip-v4")
    (rules := tmp_path / "rules.toml").write_text("noop_max = 3\nmax_steps = 80")
    run = evalsvc.evaluate(path, protocol=rules, episodes=7, db=db)
    assert (run.score.distinct_episodes, run.steps, run.runtime.steps_played) == (3, 560, 240)
    assert run_cli("verify", run.run_id, "--db", db).exit_code == 0


def test_epsilon_zero_is_greedy_and_noise_is_off_unless_asked_for(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt", noisy=True)
    (mean,), (noisy,) = play(path, db, episodes=1), play(path, db, episodes=1, noisy=True)
    assert np.array_equal(mean.actions, mean.q.argmax(axis=1))
    assert not np.array_equal(mean.q[0], noisy.q[0])


def test_risk_picks_the_action_with_the_best_lower_tail(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt", "Acrobot-v1", head=QUANTILES)
    (episode,) = play(path, db, episodes=1, risk="cvar:0.25", distributions=True)
    worst_quarter = np.sort(episode.distribution, axis=2)[:, :, :2].mean(axis=2)
    assert np.array_equal(episode.actions, worst_quarter.argmax(axis=1))
    assert not np.array_equal(episode.actions, episode.q.argmax(axis=1))


def test_a_killed_worker_changes_nothing_and_leaves_no_process(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt")
    before, killed = set(psutil.Process().children(recursive=True)), []

    def kill_one(progress):
        if progress.episodes_done and not killed:
            killed.append(set(psutil.Process().children(recursive=True)) - before)
            os.kill(max(process.pid for process in killed[0]), signal.SIGKILL)

    options = {"episodes": 400, "workers": 2}
    assert_identical(play(path, db, kill_one, **options), play(path, db, **options))
    assert killed and not any(process.is_running() for process in killed[0])


def test_only_missing_episodes_are_played(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt")
    first = evalsvc.evaluate(path, episodes=3, db=db)
    next(db.parent.rglob("1.shard")).write_bytes(b"")
    more = evalsvc.evaluate(path, episodes=5, db=db)
    assert (more.runtime.episodes_reused, more.episodes[:3]) == (2, first.episodes)
    again = evalsvc.evaluate(path, episodes=5, db=db)
    assert (again.runtime.steps_per_second, again.parity) == (None, more.parity)
    assert again.run_id != more.run_id
    for change in ({"no_cache": True}, {"epsilon": 0.1}):
        assert evalsvc.evaluate(path, episodes=5, db=db, **change).runtime.episodes_reused == 0


@pytest.mark.parametrize(
    "module",
    [
        "evalsvc.rollout.worker",
        "evalsvc.api.evaluate",
        "evalsvc.evaluation.series",
        "evalsvc.cli.commands.sql",
    ],
)
def test_slow_libraries_stay_out(module):
    slow = "{'torch', 'seaborn', 'onnx', 'pandas', 'scipy'}"
    code = f"import sys, {module}; print(*{slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_damaged_or_misplaced_file_in_the_cache_is_made_again(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt")
    first = evalsvc.evaluate(path, episodes=4, db=db, workers=1)
    folder = next(db.parent.rglob("0.shard")).parent
    (folder / "2.shard").write_bytes((folder / "3.shard").read_bytes())
    for file in (folder / "0.shard", *folder.glob("reference-*"), *folder.glob("probed-*")):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    again = evalsvc.evaluate(path, episodes=4, db=db, workers=1)
    assert again.runtime.episodes_reused == 2
    assert (again.episodes, again.parity) == (first.episodes, first.parity)
    assert again.diagnostics == first.diagnostics


def test_the_engine_holds_the_content_of_our_code(tmp_path):
    shutil.copytree(Path(evalsvc.__file__).parent, tmp_path / "evalsvc")
    code = "from evalsvc.runtime.hardware import library_versions as v; print(v()['evalsvc'])"

    def version():
        return subprocess.check_output(
            [sys.executable, "-c", code], text=True, cwd=tmp_path
        ).strip()

    assert version() == library_versions()["evalsvc"]
    with (tmp_path / "evalsvc/envs/gym_game.py").open("a") as file:
        file.write("LARGEST_UNHASHED_BYTES = 0\n")
    assert version() != library_versions()["evalsvc"]


def test_work_from_two_threads_shares_the_workers_and_a_failure_stays_its_own(tmp_path, warm):
    good = prepare(random_checkpoint(tmp_path / "a.pt"), EvaluateOptions(no_cache=True), *warm)
    bad = prepare(
        tmp_path / "a.pt", EvaluateOptions(env_factory="tests.rollout.unruly:raises"), *warm
    )
    with ThreadPoolExecutor(2) as threads:
        failing = threads.submit(episodes, bad, range(5))
        played = threads.submit(episodes, good, range(300))
    with pytest.raises(evalsvc.BadInput, match="seed 2"):
        failing.result()
    alone = prepare(tmp_path / "a.pt", EvaluateOptions(no_cache=True, max_steps=499), *warm)
    assert_identical(played.result(), episodes(alone, range(300)))


def test_work_for_a_closed_pool_is_refused_rather_than_left_waiting():
    (pool := LocalPool(1)).close()
    with pytest.raises(evalsvc.MachineError, match="stopped"):
        pool.each([repr], 1)
