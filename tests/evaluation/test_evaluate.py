"""The main job as users run it."""

import json
import shlex
import subprocess
import sys

import duckdb
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import evalsvc
from evalsvc.cli.main import cli
from evalsvc.envs.protocols import NAMED, named_protocol, resolve_protocol
from evalsvc.export import graph
from evalsvc.runtime.gpu import first_gpu
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings
from tests.support import (
    manifest_entry,
    random_checkpoint,
    random_weights,
    run_cli,
    save_checkpoint,
    shared,
    small_network,
)


def query(db, sql):
    with duckdb.connect(db, read_only=True) as store:
        return store.sql(sql).fetchall()


@pytest.mark.parametrize(
    "name",
    [
        "atari/xjh_dqn_pong.pth",
        pytest.param("atari/xjh_dueling_ddqn_enduro.pth", marks=pytest.mark.long),
    ],
)
def test_real_agents_match_their_reference_and_replay_in_stock_gymnasium(db, name):
    entry = manifest_entry(name)
    reference = entry["reference"]
    run = evalsvc.evaluate(shared(name), env=entry["env"], assume="standard", episodes=1, db=db)
    states = query(db, "SELECT action, reward, q FROM states ORDER BY step")
    np.testing.assert_allclose(states[0][2], reference["q_first_state_seed0"], atol=1e-4)
    assert run.score.mean == reference["returns"][0]
    env = gym.make(entry["env"], frameskip=1)
    env = FrameStackObservation(AtariPreprocessing(env, noop_max=30), 4)
    env.reset(seed=0)
    replayed = [env.step(action)[1:3] for action, _, _ in states]
    assert [reward for reward, _ in replayed] == [reward for _, reward, _ in states]
    assert [over for _, over in replayed].index(True) == len(states) - 1


def test_a_script_with_no_main_guard_can_evaluate_and_json_is_one_line(tmp_path):
    folder = tmp_path / "my runs é"
    random_checkpoint(folder / "agent one.pt", dueling=True)
    (folder / "script.py").write_text(
        "import evalsvc\nprint(evalsvc.evaluate('agent one.pt', episodes=3).model_dump_json())"
    )
    commands = [["script.py"], ["-m", "evalsvc", "evaluate", ".", "--episodes=3", "--json"]]
    runs = [
        json.loads(subprocess.check_output([sys.executable, *command], cwd=folder))
        for command in commands
    ]
    assert runs[0]["episodes"] == runs[1]["episodes"]
    assert (folder / "evidence" / f"{runs[1]['run_id']}.parquet").exists()


def test_a_run_that_fails_while_torch_is_loading_shows_one_message(tmp_path, db):
    weights = random_weights(small_network())
    for array in weights.arrays.values():
        array[:] = 3e38
    command = ["evaluate", save_checkpoint(tmp_path / "agent.pt", weights), "--db", db]
    done = subprocess.run([sys.executable, "-m", "evalsvc", *command], capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr


def test_the_store_holds_the_run_and_its_command_makes_it_again(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt", "LunarLander-v3", dueling=True)
    run = evalsvc.evaluate(path, episodes=4, seed=9, epsilon=0.25, db=db)
    assert run.parity.max_abs_error < 1e-5 and run.parity.max_rebuild_error < 1e-6
    scores = query(db, "SELECT sum(reward) FROM states GROUP BY episode ORDER BY episode")
    assert [score for (score,) in scores] == pytest.approx([e.score for e in run.episodes])
    again = run_cli(*shlex.split(run.command)[1:], "--db", db, "--no-cache")
    assert "Score" in again.stdout
    assert query(db, "SELECT count(DISTINCT trace_sha256), count(*) FROM episodes") == [(4, 8)]


@pytest.mark.parametrize("divisions", [0, 2])
def test_parity_catches_a_missing_or_doubled_division_by_255(tmp_path, db, monkeypatch, divisions):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5")
    scale = graph.scale_input
    wrong = {"divisor": (255.0**divisions,)}
    monkeypatch.setattr(
        graph,
        "scale_input",
        lambda g, x, spec, *rest: scale(g, x, spec.model_copy(update=wrong), *rest),
    )
    with pytest.raises(evalsvc.BadInput, match="differs from the network itself"):
        evalsvc.evaluate(path, episodes=1, max_steps=20, db=db)
    assert not db.exists()


def test_an_agent_that_never_serves_ends_at_the_cap_and_is_told_how_to(tmp_path, db):
    weights = random_weights(small_network("ALE/Breakout-v5"))
    weights.arrays["q_stream.0.bias"][0] = 100
    path = save_checkpoint(tmp_path / "idle.pt", weights, "ALE/Breakout-v5")
    run = evalsvc.evaluate(path, episodes=2, max_steps=700, db=db)
    assert all(e.end_reason == "truncated" and e.stalled_steps > 690 for e in run.episodes)
    assert (run.score.distinct_episodes, run.score.ci_low) == (1, None)
    assert any("--serve fire" in finding.next_step for finding in run.findings)
    helped = evalsvc.evaluate(path, episodes=2, serve="fire", db=db)
    assert all(e.end_reason == "terminated" and not e.stalled_steps for e in helped.episodes)


def test_a_folder_goes_in_training_order_and_past_a_bad_file(tmp_path, db):
    for step in (900, 1000):
        weights = random_weights(small_network(), step)
        save_checkpoint(tmp_path / "run" / f"model_{step}.pt", weights, step=step)
    (tmp_path / "run" / "model_950.pt").write_bytes(b"")
    result = run_cli("evaluate", tmp_path / "run", "--episodes", 2, "--db", db, "--json")
    steps = [json.loads(line)["checkpoint"]["train_steps"] for line in result.stdout.splitlines()]
    assert (result.exit_code, steps) == (2, [900, 1000])
    assert "model_950.pt" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--env", "ALE/Pogn-v5"], "ALE/Pong-v5"),
        (["--env", "LunarLander-v2"], "LunarLander-v3"),
        (["--env", "Acrobot-v1"], "Acrobot-v1"),
        (["--env", "Pendulum-v1"], "discrete"),
        (["--env", "os:Env-v0"], "--env-factory"),
        (["--episodes", 0], "episodes"),
        (["--epsilon", "nan"], "epsilon"),
        (["--protocol", "natur"], "nature"),
        (["--protocol", "nature"], "Atari"),
        (["--risk", "cvar:0.25"], "distributional"),
        (["--noisy"], "noisy layers"),
    ],
)
def test_bad_options_exit_2_with_the_cause_and_write_nothing(tmp_path, db, flags, cause):
    result = run_cli("evaluate", random_checkpoint(tmp_path / "agent.pt"), "--db", db, *flags)
    assert (result.exit_code, result.stdout, db.parent.exists()) == (2, "", False)
    assert cause in result.stderr


@pytest.mark.skipif(first_gpu() is not None, reason="needs a machine with no GPU")
def test_cuda_never_falls_back(tmp_path, db):
    path = random_checkpoint(tmp_path / "agent.pt")
    result = run_cli("evaluate", path, "--device", "cuda", "--db", db)
    assert (result.exit_code, db.exists()) == (4, False)
    run = evalsvc.evaluate(path, episodes=1, db=db)
    assert (run.engine.provider, run.runtime.peak_vram_bytes) == ("CPUExecutionProvider", None)


def test_a_protocol_file_reads_the_same_as_windows_saves_it(tmp_path):
    (tmp_path / "mine.TOML").write_bytes(
        b'\xef\xbb\xbfEpsilon = 0.05\r\nnoop-max = 8\r\nserve="Fire"'
    )
    expected = PlaySettings(epsilon=0.05, noop_max=8, serve="fire")
    assert named_protocol(str(tmp_path / "mine.TOML")) == expected


@pytest.mark.parametrize("name", NAMED)
def test_a_protocol_never_changes_the_pixels(name):
    play = PlaySettings(env="ALE/Pong-v5").overridden_by(named_protocol(name))
    assert resolve_protocol(play, Pixels(pipeline="cleanrl")).pixels == Pixels(pipeline="cleanrl")


def test_unlike_protocols_name_the_setting_but_two_ids_of_one_game_agree():
    def resolved(env, **play):
        return resolve_protocol(PlaySettings(env=env, **play), Pixels())

    old = resolved("PongNoFrameskip-v4")
    assert old.differences(resolved("ALE/Pong-v5")) == {"sticky_prob": (0, 0.25)}
    assert old.differences(resolved("ALE/Pong-v5", sticky_prob=0)) == {}


@pytest.mark.parametrize("command", cli.list_commands(None))
def test_every_command_has_help(command):
    assert run_cli(command, "--help").exit_code == 0
    assert cli.get_command(None, command).help
