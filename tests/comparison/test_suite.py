import csv
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import evalsvc
from evalsvc.checkpoints.native import write_checkpoint
from evalsvc.comparison.suite_layout import _by_layout, _by_names, _by_step, find_trainings
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings
from tests.support import FACTS, ROOT, random_weights, run_cli, small_network

ODD = "=a_b & 50% [\N{GREEK SMALL LETTER LAMDA}]"


@pytest.mark.parametrize(
    ("path", "recorded", "expected"),
    [
        ("dqn/CartPole-v1/seed-3/checkpoints/model_500_steps.zip", None, ("dqn", "3")),
        ("cartpole/c51/2/final.pt", 2, ("c51", "2")),
        ("ppo/CartPole-v1_1/CartPole-v1.zip", 99, ("ppo", "1")),
        ("CartPole-v1__dqn__4__1700000000/dqn.cleanrl_model", None, ("dqn", "4")),
        ("dqn_CartPole-v1_seed7.zip", 7, ("dqn", "7")),
        ("nstep-3/CartPole-v1/model.zip", 0, ("nstep-3", "0")),
        ("dqn/CartPole-v1/5000.zip", None, ("dqn", "dqn/CartPole-v1")),
        ("dqn/CartPole-v1/20000/model.zip", 3, ("dqn", "3")),
        ("dqn/CartPole-v1/seed-1000/model_5000.zip", None, ("dqn", "1000")),
        ("dqn-1/last.pt", 1, ("dqn", "1")),
    ],
)
def test_usual_layouts_are_read(path, recorded, expected):
    assert _by_names(Path(path), "CartPole-v1", recorded) == expected


def test_a_layout_can_be_stated():
    assert _by_layout(Path("x/a-1/b.pt"), "*/{algorithm}-{seed}") == {"algorithm": "a", "seed": "1"}


def test_two_runs_are_never_taken_for_one():
    with pytest.raises(evalsvc.BadInput, match="name their seeds"):
        _by_step([(9, Path("monday.zip")), (9, Path("tuesday.zip"))])
    assert [*_by_step([(9, Path("final.zip")), (9, Path("rl_model_9_steps.zip"))])] == [9]


def test_a_retired_id_is_not_played_under_other_rules_unasked(tmp_path):
    facts = {"training": FACTS, "play": PlaySettings(env="Acrobot-v0"), "pixels": Pixels()}
    weights = random_weights(small_network(), 0)
    write_checkpoint(tmp_path / "dqn.pt", weights, algorithm="dqn", step=1, seed=0, **facts)
    with pytest.raises(evalsvc.BadInput, match="add --env Acrobot-v1"):
        find_trainings(tmp_path, None, None)
    assert [one.env for one in find_trainings(tmp_path, None, "Acrobot-v1")] == ["Acrobot-v1"]


def test_a_suite_resumes_and_keeps_names_as_text(tmp_path, db):
    for number, (name, step) in enumerate([(ODD, 1), (ODD, 2), ("plain", 1), ("plain", 2)]):
        path = tmp_path / "runs" / name / "seed-0" / f"step-{step}.pt"
        facts = {"training": FACTS, "play": PlaySettings(env="CartPole-v1"), "pixels": Pixels()}
        weights = random_weights(small_network(), number)
        write_checkpoint(path, weights, algorithm="dqn", step=step, seed=0, **facts)
    words = ("suite", tmp_path / "runs", "--episodes", 3, "--workers", 1, "--db", db)
    assert "one training seed" in run_cli(*words, "--final").stdout
    first = set(evalsvc.runs(db=db).run_id)
    scale = ("--scale", "CartPole-v1", 0, 500)
    found = json.loads(run_cli(*words, *scale, "--json", "-o", tmp_path / "out").stdout)
    runs = evalsvc.runs(db=db, tags={"algorithm": ODD}).sort_values("train_steps")
    assert {id_ for group in found["groups"] for id_ in group["run_ids"]} == first
    assert len(evalsvc.runs(db=db)) == 4 and found["groups"][0]["iqm"]["ci_low"] is None
    assert [y["value"] for y in found["curves"][0]["y"]] == pytest.approx([*runs.score_mean / 500])
    written = {path.name: path for path in (tmp_path / "out").iterdir()}
    assert r"=a\_b \& 50\% {[}$\lambda${]} &" in written["aggregates.tex"].read_text()
    assert "3 episodes from seed 0" in written["games.md"].read_text()
    assert [*csv.reader(written["aggregates.csv"].read_text().splitlines())][1][0] == f"'{ODD}"
    assert {"curves.pdf", "profiles.svg", "improvements.pdf"} <= written.keys()


@pytest.mark.filterwarnings("ignore:Path .* does not exist")
def test_the_example_gives_the_figures_of_their_definitions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "1"])
    suite = runpy.run_path(str(ROOT / "examples" / "paper_table.py"))["suite"]
    raw = evalsvc.runs().set_index(["tag.algorithm", "tag.seed", "env_id"]).score_mean.unstack()
    low, high = np.transpose([suite.scales[game] for game in raw.columns])
    tables = [((raw.loc[name] - low) / (high - low)).to_numpy() for name in ("DQN", "QRDQN")]
    assert high.tolist() == [-100, 475, -110] and tables[0].shape == (5, 3)
    for scores, group, profile in zip(tables, suite.groups, suite.profiles, strict=True):
        assert group.iqm.value == pytest.approx(stats.trim_mean(scores, 0.25, axis=None))
        assert group.optimality_gap.value == pytest.approx(np.maximum(1 - scores, 0).mean())
        assert [y.value for y in profile.y] == pytest.approx(
            [(scores > x).mean() for x in profile.x]
        )
    wins = stats.mannwhitneyu(tables[1], tables[0]).statistic.mean() / 25
    assert suite.improvements[0].probability.value == pytest.approx(wins)
    assert (tmp_path / "aggregates.pdf").read_bytes().startswith(b"%PDF")
