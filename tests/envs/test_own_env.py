"""Naming an environment, its arguments and its figures, against a plain Gymnasium loop."""

import json
import os
import shlex

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import evalsvc
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.gating.run import run_gate
from evalsvc.spec.env_kwargs import kwargs_texts, parse_grid, parse_kwargs
from evalsvc.spec.gate import gate_options
from evalsvc.spec.options import EvaluateOptions
from tests.envs import shops
from tests.support import random_weights, run_cli, save_checkpoint, small_network

SHOP = "tests.envs.shops:Shop-v1"


def checkpoint(path, env="Shop-v1", seed=0, **play):
    return save_checkpoint(path, random_weights(small_network(), seed), env, **play)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("agent") / "agent.pt", env_kwargs={"price": 2})


def evaluated(agent, warm, **options):
    settings = EvaluateOptions.checked({"episodes": 6} | options, "Options")
    return record(prepare(agent, settings, *warm), settings.seeds, warm[0])


def plain_loop(env, seed):
    env.reset(seed=seed)
    steps = [env.step(0) for _ in range(5)]
    return pytest.approx(sum(step[1] for step in steps)), steps[-1][4]


def scores(run):
    return [episode.score for episode in run.episodes]


def test_a_checkpoints_arguments_apply_to_its_own_id_under_those_given(agent, warm, tmp_path):
    run = evaluated(agent, warm, env=SHOP, env_kwargs={"chance": 0.9})
    assert run.protocol.env_kwargs == {"chance": 0.9, "price": 2}
    assert scores(run) == [plain_loop(shops.Shop(2), seed)[0] for seed in range(6)]
    assert f"--env {SHOP} --env-kwarg chance=0.9" in run.command
    [(stored,)] = warm[0].query(f"SELECT env_kwargs FROM runs WHERE run_id = '{run.run_id}'").rows
    assert json.loads(stored) == run.protocol.env_kwargs
    (rules := tmp_path / "rules.toml").write_text('[env_kwargs]\nprice = 3\nLabel = "A b"')
    other = evaluated(agent, warm, protocol=rules)
    assert other.protocol.env_kwargs == {"Label": "A b", "price": 3}
    assert other.protocol_id != run.protocol_id
    assert not prepare(agent, EvaluateOptions(env="CartPole-v1"), *warm).protocol.env_kwargs


def test_a_stock_game_takes_arguments(tmp_path, warm):
    path = save_checkpoint(tmp_path / "a.pt", random_weights(small_network()))
    kwargs = {"sutton_barto_reward": True, "max_episode_steps": 700}
    run = evaluated(path, warm, env_kwargs=kwargs)
    assert (scores(run), run.protocol.max_steps) == ([-1] * 6, 700)


@pytest.mark.parametrize(
    "kwargs",
    [{"prices": "../x"}, {"prices": "os:system"}, {"Label": [{"a": "a.b"}]}, {"data_file": "x"}],
)
def test_a_file_passes_no_argument_that_could_open_a_path(tmp_path, warm, kwargs):
    path = checkpoint(tmp_path / "a.pt", env_kwargs=kwargs)
    with pytest.raises(evalsvc.BadInput, match="could open a path"):
        prepare(path, EvaluateOptions(), *warm)
    if "data_file" not in kwargs:
        assert prepare(path, EvaluateOptions(env_kwargs=kwargs), *warm).protocol.env_kwargs


@pytest.mark.parametrize("line", [f'env = "{SHOP}"', 'env_module = "os"'])
def test_no_file_names_a_module(tmp_path, agent, db, line):
    (file := tmp_path / "file.toml").write_text(line)
    for words in (
        ("gate", agent, "--min-score", 0, "--config", file),
        ("train", "--algo", "dqn", "--steps", 1, "--out", tmp_path / "run", "--config", file),
    ):
        result = run_cli(*words, "--db", db)
        assert (result.exit_code, "names a module" in result.stderr) == (2, True)


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\x7f"), max_size=5)
VALUES = st.recursive(
    st.booleans() | st.integers(-9, 9) | st.floats(-1e9, 1e9) | TEXT | st.just("2024-01-01"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@given(VALUES)
def test_a_printed_argument_reads_back(value):
    assert parse_kwargs(shlex.split(shlex.join(kwargs_texts({"key": value})))) == {"key": value}


def test_a_grid_takes_words_numbers_and_lists():
    grid = parse_grid(["a=x, 2,true", "b=[1,2],[3]", 'c="p,q"'])
    assert grid == {"a": ["x", 2, True], "b": [[1, 2], [3]], "c": ["p,q"]}


def test_a_sweep_plays_every_point_and_goes_on_past_a_bad_one(agent, db):
    grid = ("--grid", "price=1,-1,3", "--grid", "chance=0,1")
    result = run_cli("sweep", agent, "--env", SHOP, *grid, "--episodes", 2, "--db", db, "--json")
    assert (result.exit_code, "cannot be negative" in result.stderr) == (2, True)
    rows = [row for row in json.loads(result.stdout)["rows"] if not row["error"]]
    assert [[*row["point"].values()] for row in rows] == [[1, 0], [1, 1], [3, 0], [3, 1]]
    assert rows[2]["score"]["mean"] == pytest.approx(3 * rows[0]["score"]["mean"])
    assert [row["info"]["is_success"]["mean"] for row in rows] == [0, 1, 0, 1]


def test_info_keeps_last_values_and_success_unasked(agent, warm):
    run = evaluated(agent, warm, info=["sold", "opening", "till.cash"], episodes=20)
    for episode in run.episodes:
        last = plain_loop(shops.Shop(2), episode.seed)[1]
        kept = {"is_success": last["is_success"], "till.cash": last["till"]["cash"]}
        assert episode.info == {"sold": 5, "opening": 7, **kept}
    rate = run.info["is_success"]
    exact = binomtest(round(rate.mean * 20), 20).proportion_ci()
    assert (rate.ci_low, rate.ci_high) == pytest.approx(exact, abs=0.002)
    query = f"SELECT count(*) FROM episode_info WHERE run_id = '{run.run_id}'"
    assert warm[0].query(query).rows == [(80,)]
    with pytest.raises(evalsvc.BadInput, match=r"'sould'.*Use one of sold"):
        evaluated(agent, warm, info="sould")


@pytest.mark.parametrize(
    ("chance", "count", "rule", "outcome"),
    [
        (1, 59, {"min_info": {"is_success": 0.95}}, "pass"),  # 0.95 ** 59 is just under 0.05
        (1, 58, {"min_info": {"is_success": 0.95}}, "undecided"),
        (0.5, 30, {"min_info": {"is_success": 0.95}}, "fail"),
        (0.5, 30, {"max_info": {"till.cash": 1.6}}, "pass"),
        (0.5, 30, {"max_info": {"till.cash": 0.4}}, "fail"),
    ],
)
def test_a_gate_bounds_a_figure(agent, warm, chance, count, rule, outcome):
    options = gate_options(None, rule | {"episodes": count, "env_kwargs": {"chance": chance}})
    assert run_gate(agent, options, *warm).outcome == outcome


def test_an_environment_that_does_not_repeat_is_never_reused_or_paired(agent, warm, tmp_path):
    unseeded = {"env_kwargs": {"seeded": False}}
    first, second = (evaluated(agent, warm, **unseeded) for _ in range(2))
    assert (first.reproducible, second.runtime.episodes_reused) == (False, 0)
    rules = {"baseline": checkpoint(tmp_path / "b.pt", seed=1, env_kwargs={"price": 2})}
    rules |= {"max_drop": 9, "score_range": (0, 10), "episodes": 20}
    verdict = run_gate(agent, gate_options(None, rules | unseeded), *warm)
    runs = [warm[0].run(side.run_id) for side in (verdict.candidate, verdict.baseline)]
    assert set.isdisjoint(*({episode.seed for episode in run.episodes} for run in runs))


def test_a_second_run_reuses_episodes_until_any_data_changes(agent, warm, tmp_path):
    file, prices = tmp_path / "prices.txt", np.arange(200.0)
    options = {"env_kwargs": {"prices": str(tmp_path / "prices")}, "episodes": 200}
    np.savetxt(file, prices)
    first, second = (evaluated(agent, warm, **options) for _ in range(2))
    assert (first.reproducible, second.reproducible) == (True, True)
    assert (second.runtime.episodes_reused, scores(second)) == (200, scores(first))
    prices[150] += 0.25  # of an episode that no sample replays
    np.savetxt(file, prices)
    third = evaluated(agent, warm, **options)
    assert third.episodes[150].score == pytest.approx(first.episodes[150].score + 0.25)
    assert third.runtime.episodes_reused == 0


def test_a_change_that_no_hash_sees_is_found_by_replay(agent, db, monkeypatch):
    def factory():
        return gym.wrappers.TransformReward(shops.Shop(), lambda r: r * int(os.getenv("RATE")))

    means = []
    for rate in "12":
        monkeypatch.setenv("RATE", rate)
        run = evalsvc.evaluate(agent, env_factory=factory, episodes=3, workers=1, db=db)
        means.append(run.score.mean)
    assert means[1] == pytest.approx(2 * means[0])


@pytest.mark.parametrize(("holds", "once"), [("nothing", True), ("lock", False), ("view", False)])
def test_a_slow_constructor_is_paid_once_where_a_copy_is_safe(agent, warm, tmp_path, holds, once):
    log = tmp_path / "log"
    options = EvaluateOptions(env_factory=shops.Slow, env_kwargs={"log": str(log), "holds": holds})
    played = list(episodes(prepare(agent, options, *warm), range(5)))
    assert (log.read_text() == "built\n") == once
    assert [one.score for one in played] == [plain_loop(shops.Slow(log), s)[0] for s in range(5)]


@pytest.mark.parametrize(("fault", "cause"), [("hangs", "over 2 s"), ("crashes", "Segmentation")])
def test_a_constructor_that_hangs_or_crashes_is_bad_input(agent, warm, fault, cause):
    options = {"env_kwargs": {"fault": fault}, "step_timeout": 2 if fault == "hangs" else 60}
    with pytest.raises(evalsvc.BadInput, match=f"{cause}.* made"):
        evaluated(agent, warm, env_factory=shops.faulty, **options)


def test_what_native_code_prints_stays_out_of_the_output(agent, warm, capfd):
    options = {"env_kwargs": {"fault": "prints"}, "diagnostics": True}
    evaluated(agent, warm, env_factory=shops.faulty, **options)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ([0, 0], "allowed no action"),
        (None, "gave no action mask"),
        ([0, -np.inf], "not 1 or 0 for each of 2"),
        ([1], "not 1 or 0 for each of 2"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_bad_input(agent, warm, mask, cause):
    def factory():
        (env := shops.Shop()).action_masks = lambda: [1, 1] if env.steps < 3 else mask
        return env

    with pytest.raises(evalsvc.BadInput, match=f"{cause}.* at step 2 .* seed 0"):
        evaluated(agent, warm, env_factory=factory, action_mask=True, episodes=1)


def test_each_environment_is_closed_when_its_episode_ends(agent, warm, tmp_path):
    def factory():
        (marker := tmp_path / os.urandom(8).hex()).touch()
        (env := shops.Shop()).close = marker.unlink
        return env

    evaluated(agent, warm, env_factory=factory)
    assert not list(tmp_path.iterdir())


def test_a_crash_in_random_play_is_bad_input(agent, warm):
    def factory():
        def reward(paid):
            return paid if env.day < 10 else os._exit(0)

        return gym.wrappers.TransformReward(env := shops.Shop(), reward)

    with pytest.raises(evalsvc.BadInput, match=r"exited with status 0.* seed 10"):
        evaluated(agent, warm, env_factory=factory, diagnostics=True)
