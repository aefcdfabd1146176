"""Training and studies on an environment of the user's own."""

import numpy as np
import pytest
import torch

from tests.support import run_cli

LADDER = ("--env", "tests.envs.shops:Ladder-v1")


def train(out, db, *more):
    flags = ("--algo", "q-learning", "--steps", 400, "--action-mask", "--out", out, "--db", db)
    return run_cli("train", *LADDER, *flags, *more)


def test_a_table_learns_the_values_of_the_allowed_actions(tmp_path, db):
    settings = ("--set", "gamma=1", "--set", "step_size=1", "--set", "step_size_power=0")
    result = train(tmp_path, db, "--env-kwarg", "rungs=4", *settings)
    assert result.exit_code == 0, result.output
    table = torch.load(tmp_path / "step-00000400.pt")["weights"]["q_stream.0.weight"].T
    np.testing.assert_allclose(table[:3], [[-4, -3, 0], [-3, -2, 0], [-2, -1, 0]])


def test_a_crash_while_a_table_trains_is_bad_input(tmp_path, db):
    result = train(tmp_path, db, "--env-kwarg", "fatal_episode=20")
    assert (result.exit_code, "Segmentation fault" in result.stderr) == (2, True)


STUDY = """seeds = [0]
steps = 400
algos = ["q-learning"]
envs = ["Ladder-v1", {env = "Ladder-v1", env_kwargs = {rungs = 4}}]
[train]
action_mask = true
checkpoints = 1
[evaluate]
episodes = 2
"""


def test_a_study_takes_one_id_under_two_sets_of_arguments(tmp_path, db):
    (file := tmp_path / "study.toml").write_text(STUDY)
    result = run_cli("study", file, *LADDER, "--out", tmp_path / "out", "--db", db)
    assert result.exit_code == 0, result.output
    query = "SELECT env_kwargs, score_mean FROM runs ORDER BY 2"
    printed = run_cli("sql", query, "--db", db, "--csv").stdout
    assert [line.rpartition(",")[2] for line in printed.splitlines()[1:]] == ["-3.0", "-2.0"]


@pytest.mark.parametrize("table", ["train", "evaluate"])
def test_a_study_file_passes_no_path(tmp_path, db, table):
    text = STUDY.replace(f"[{table}]", f'[{table}]\nenv_kwargs = {{rungs = "../x"}}')
    (file := tmp_path / "study.toml").write_text(text)
    result = run_cli("study", file, *LADDER, "--out", tmp_path / "out", "--db", db)
    assert (result.exit_code, "could open a path" in result.stderr) == (2, True)
