import json
import shlex

import pytest
import torch

from evalsvc.store.store import Store
from tests.support import run_cli

BASE = ["train", "--env", "CartPole-v1", "--algo", "dqn", "--steps", 105]


def test_train_writes_checkpoints_a_record_and_a_command_that_repeats_it(tmp_path, db):
    config = tmp_path / "settings.toml"
    config.write_bytes(
        b"\xef\xbb\xbfWarmup = 25\r\nbatch-size = 4\r\nprioritized = true\r\nseed = 9"
    )
    changes = ["--config", config, "--set", "batch_size=8", "--set", "hidden=8,8", "--seed", 3]
    result = run_cli(*BASE, *changes, "--out", tmp_path / "a", "--db", db, "--json")
    record = json.loads(result.stdout)
    wanted = {"warmup": 25, "batch_size": 8, "prioritised": True, "seed": 3, "hidden": [8, 8]}
    assert record["settings"].items() >= wanted.items()
    names = sorted(path.name for path in (tmp_path / "a").glob("*.pt"))
    assert (len(names), names[0], names[-1]) == (10, "step-00000010.pt", "step-00000105.pt")
    assert torch.load(tmp_path / "a" / names[-1], weights_only=True)["step"] == 105
    stored = Store(db).query(
        "SELECT algorithm, env_id, seed, steps, updates, peak_ram_bytes > 1e8, "
        "(SELECT max(step) FROM training_curves) FROM training_runs"
    )
    assert stored.rows == [("dqn", "CartPole-v1", 3, 105, 10, True, 105)]

    again = run_cli(*shlex.split(record["command"])[1:-1], tmp_path / "b", "--db", db)
    assert "105 steps and 10 updates" in again.stdout
    assert (tmp_path / "b" / names[-1]).read_bytes() == (tmp_path / "a" / names[-1]).read_bytes()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--algo", "rainbw"], "Did you mean rainbow"),
        (["--env", "CartPol-v1"], "Did you mean CartPole"),
        (["--env", "Pendulum-v1"], "discrete"),
        (["--env", "absent:Thing-v0"], "Cannot load absent"),
        (["--steps", "0"], "steps is 0"),
        (["--seed", "-1"], "seed is -1"),
        (["--set", "n_steps=3"], "did you mean 'n_step'"),
        (["--set", "gamma"], "key and a value"),
        (["--set", "gamma=nan"], "gamma is nan"),
        (["--set", "warmup=2"], "at least games * n_step"),
        (["--set", "centring=max"], "dueling=true"),
        (["--set", "torso=nature"], "torso=mlp"),
        (["--set", "serve=fire"], "only for an Atari"),
        (["--set", "observation_divisor=1,2"], "one for each entry"),
        (["--set", "hidden=16384,16384,16384"], "limit"),
        (["--algo", "q-learning"], "numbered states"),
        (["--config", "missing.toml"], "not a file"),
    ],
)
def test_bad_input_is_explained_and_leaves_nothing(tmp_path, db, words, message):
    result = run_cli(*BASE, *words, "--out", tmp_path / "run", "--db", db)
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_never_falls_back(tmp_path, db):
    assert run_cli(*BASE, "--device", "cuda", "--out", tmp_path / "run", "--db", db).exit_code == 4


def test_a_replay_that_cannot_fit_is_refused_at_once(tmp_path, db):
    huge = ["--env", "ALE/Pong-v5", "--steps", 10**10, "--set", f"replay_size={10**10}"]
    result = run_cli(*BASE, *huge, "--out", tmp_path / "run", "--db", db)
    assert (result.exit_code, "replay_size" in result.stderr) == (4, True)
