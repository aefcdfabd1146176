import csv
import json

import numpy as np
import pytest
from evalsvc_trainer.study_file import read_study
from scipy import stats

from evalsvc.store.store import Store
from tests.service.processes import Cluster
from tests.support import ROOT, run_cli

STUDY = """
envs = ["CartPole-v1"]
seeds = [1, 2]
steps = 120

[train]
checkpoints = 2
warmup = 40
hidden = [8, 8]

[evaluate]
episodes = 3

[variants.qr]
algo = "qr-dqn"

[variants.qr-cvar]
algo = "qr-dqn"
risk = "cvar:0.25"
"""
TABLES = """
envs = [{ env = "evalsvc/GridWorld-v0", steps = 200 }]
algos = ["q-learning", "double-q-learning"]
seeds = [1, 2, 3]
train.checkpoints = 2
evaluate = { episodes = 4, epsilon = 1 }
"""


def run_study(tmp_path, db, text, *words):
    (file := tmp_path / "study.toml").write_text(text)
    return run_cli("study", file, "--db", db, "--workers", 1, "--json", *words)


def counts(db):
    query = "SELECT (SELECT count(*) FROM training_runs), (SELECT count(*) FROM runs)"
    return Store(db).query(query).rows[0]


def test_a_study_runs_its_grid_once_and_goes_on_from_there(tmp_path, db):
    first = json.loads(run_study(tmp_path, db, TABLES.replace("1, 2, 3", "1, 2")).stdout)
    assert counts(db) == (4, 8)
    result = json.loads(run_study(tmp_path, db, TABLES).stdout)
    assert counts(db) == (6, 12)
    assert result["rows"][:8] == first["rows"]

    rows = list(csv.DictReader((tmp_path / "study" / "results.csv").read_text().splitlines()))
    single, double = (
        np.array(
            [float(r["exact_gap"]) for r in rows if (r["variant"], r["step"]) == (name, "200")]
        )
        for name in ("q-learning", "double-q-learning")
    )
    expected = stats.ttest_rel(double, single).confidence_interval()
    found = result["summaries"][1]["differences"]["exact_gap"]
    assert (found["ci_low"], found["ci_high"]) == pytest.approx(tuple(expected))
    assert "double-q-learning less q-learning" in (tmp_path / "study" / "summary.md").read_text()
    assert rows[0]["run_id"] in (tmp_path / "study" / "report.html").read_text()

    changed = run_study(tmp_path, db, TABLES.replace("200", "300"))
    assert (changed.exit_code, "steps was 200 and is now 300" in changed.stderr) == (2, True)


@pytest.mark.long
def test_a_cluster_gives_the_local_results_and_a_risk_shares_its_training(tmp_path, db):
    local = json.loads(run_study(tmp_path, db, STUDY).stdout)
    assert counts(db) == (2, 8)
    other = tmp_path / "other"
    other.mkdir()
    with Cluster(other) as cluster:
        remote = run_study(other, other / "far.duckdb", STUDY, "--cluster", cluster.address)
    figures = [
        [(row["variant"], row["score"], row["gap"]) for row in result["rows"]]
        for result in (local, json.loads(remote.stdout))
    ]
    assert figures[0] == figures[1]
    last = "study/runs/CartPole-v1/qr/seed-2/step-00000120.pt"
    assert (other / last).read_bytes() == (tmp_path / last).read_bytes()


@pytest.mark.long
def test_a_cell_that_diverges_is_named_and_the_others_finish(tmp_path, db):
    text = STUDY.replace('risk = "cvar:0.25"', "learning_rate = 1e30").replace("[1, 2]", "[1]")
    result = run_study(tmp_path, db, text)
    assert (result.exit_code, len(json.loads(result.stdout)["rows"])) == (2, 2)
    assert "qr-cvar on CartPole-v1, seed 1: The loss" in (tmp_path / "study/summary.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 2]", "[1, 1]", "twice"),
        ("seeds", "seed", "seeds"),
        ('risk = "cvar:0.25"', 'envs = ["Acrobot-v1"]', "must list some of"),
        ("steps = 120", "", "steps"),
        ("warmup", "warm_up", "did you mean 'warmup'"),
        ("episodes = 3", 'env_factory = "os:getcwd"', "has no key 'env_factory'"),
        ("episodes = 3", 'protocol = "nature"', "only for an Atari"),
        ('"qr-dqn"', '"dqn"', "needs a distribution"),
        ("variants.qr]", 'variants."../qr"]', "name is '../qr'"),
    ],
)
def test_a_bad_file_is_refused_before_any_training(tmp_path, db, old, new, message):
    result = run_study(tmp_path, db, STUDY.replace(old, new))
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


@pytest.mark.parametrize("file", sorted((ROOT / "evidence").glob("*.toml")), ids=lambda p: p.stem)
def test_the_committed_studies_are_valid(file, tmp_path):
    assert read_study(file, tmp_path)[1]
