import csv
import json
import lzma
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from evalsvc_trainer.study import run as studying
from evalsvc_trainer.study.cells import read_cell, write_cell
from evalsvc_trainer.study.file import read_study
from evalsvc_trainer.study.pages import results_csv
from evalsvc_trainer.study.results import Finished
from scipy import stats

from evalsvc.store.evidence import Evidence
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.system.files import file_sha256
from tests.store.outside import contents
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
seeds = [1, 2]
records = "last"
train.checkpoints = 2
evaluate = { episodes = 4, epsilon = 1 }
"""


def run_study(tmp_path, db, text, *words):
    (file := tmp_path / "study.toml").write_text(text)
    return run_cli("study", file, "--db", db, "--workers", 1, "--json", *words)


def unpacked(path):
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def counts(db):
    query = "SELECT (SELECT count(*) FROM training_runs), (SELECT count(*) FROM runs)"
    return Store(db).query(query).rows[0]


CELL = Path("study/cells/evalsvc-GridWorld-v0/q-learning/seed-1.jsonl.xz")


@pytest.fixture(scope="module")
def committed(tmp_path_factory):
    """A folder with a finished study, less what git would ignore; and the study's result."""
    folder = tmp_path_factory.mktemp("committed")
    with chdir(folder):
        result = run_study(folder, folder / "first.duckdb", TABLES)
    assert result.exit_code == 0, result.stderr
    assert counts(folder / "first.duckdb") == (4, 8)
    assert (
        run_cli("runs", "import", folder / "study", "--db", folder / "first.duckdb").exit_code == 0
    )
    result = json.loads(result.stdout)
    assert result["rows"][-1]["run_id"][:8] in (folder / "study/report.html").read_text()
    ignores = [(folder / place / ".gitignore").read_text() for place in ("study", "study/runs")]
    assert ignores == ["/report.html\n", "*\n"]
    shutil.rmtree(folder / "study/runs")
    (folder / "study/report.html").unlink()
    return folder, result


@pytest.fixture
def clone(committed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(studying, "write_figures", lambda *_: None)  # slow, and drawn once above
    shutil.copytree(committed[0] / "study", "study")
    return committed[1]


def test_committed_results_load_anywhere_and_name_no_place(committed, db):
    folder, _ = committed
    files = [path for path in (folder / "study").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {"", ".csv", ".md", ".png", ".xz"}
    assert not [path for path in files if folder.name.encode() in unpacked(path)]
    assert run_cli("runs", "import", folder / "study", "--db", db).exit_code == 0
    assert counts(db) == (4, 4)


def test_cells_of_version_1_are_read_and_left_as_they_are(tmp_path, db, monkeypatch):
    """`released_study/` was written by version 0.1.0."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).with_name("released_study"), "study")
    [rows] = Path("study/cells").rglob("steps.csv")
    expected = rows.read_text()
    rows.write_text(expected, newline="\r\n")  # as git checks it out on Windows
    before = contents(Path("study/cells"))
    one_cell = TABLES.replace("1, 2", "1").replace(', "double-q-learning"', "")
    assert run_study(tmp_path, db, one_cell).exit_code == 0
    assert Path("study/results.csv").read_text() == expected
    assert (contents(Path("study/cells")), db.exists()) == (before, False)


def test_a_clone_goes_on_from_the_committed_cells(clone, tmp_path, db):
    result = json.loads(run_study(tmp_path, db, TABLES.replace("1, 2", "1, 2, 3")).stdout)
    assert counts(db) == (2, 4)
    assert [row for row in result["rows"] if row["seed"] < 3] == clone["rows"]

    rows = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))

    def last(measure):
        return [
            np.array([float(r[measure]) for r in rows if (r["variant"], r["step"]) == (v, "200")])
            for v in ("double-q-learning", "q-learning")
        ]

    expected = stats.ttest_rel(*last("exact_gap")).confidence_interval()
    found = result["summaries"][1]["differences"]["exact_gap"]
    assert (found["ci_low"], found["ci_high"]) == pytest.approx(tuple(expected))
    wins = stats.mannwhitneyu(*last("score")).statistic
    assert result["summaries"][1]["improvement"]["value"] == pytest.approx(wins / 9)
    assert "double-q-learning less q-learning" in Path("study/summary.md").read_text()


def test_a_variant_with_fewer_seeds_is_paired_on_those(clone, tmp_path, db):
    costly = '[variants.costly]\nalgo = "q-learning"\nstep_size = 0.5\nseeds = [2]\n'
    result = json.loads(run_study(tmp_path, db, TABLES + costly).stdout)
    assert (result["cells"], counts(db)[0]) == (5, 1)
    gaps = {(row["variant"], row["seed"]): row["exact_gap"] for row in result["rows"]}
    found = result["summaries"][2]["differences"]["exact_gap"]
    assert found["value"] == pytest.approx(gaps["costly", 2] - gaps["q-learning", 2])
    assert found["ci_low"] is None


def test_a_stopped_study_has_a_summary_of_what_is_done(clone, tmp_path, db, monkeypatch):
    write_cell = studying.write_cell

    def only_the_first(folder, cell, finished):
        if cell.variant != "q-learning":
            raise KeyboardInterrupt
        return write_cell(folder, cell, finished)

    monkeypatch.setattr(studying, "write_cell", only_the_first)
    more = TABLES.replace("1, 2", "1, 2, 3")
    assert run_study(tmp_path, db, more).exit_code == 130
    assert "5 of 6 cells are done" in Path("study/summary.md").read_text()
    monkeypatch.setattr(studying, "write_cell", write_cell)
    assert run_study(tmp_path, db, more).exit_code == 0
    assert counts(db)[0] == 2


def test_equal_cells_are_copied_from_a_named_study(clone, tmp_path, db):
    Path("second").mkdir()
    Path("second/.gitignore").write_text("mine")
    result = run_study(tmp_path, db, TABLES + 'reuse = ["absent", "study"]', "--out", "second")
    assert json.loads(result.stdout)["rows"] == clone["rows"]
    assert len(list(Path("second/cells").rglob("*.xz"))) == 4
    assert Path("second/.gitignore").read_text() == "mine"
    assert not db.exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("study.toml", "200", "300", "steps was 200 and is now 300"),
        ("study.toml", "episodes = 4", "episodes = 5", "evaluate.episodes was 4 and is now 5"),
        ("study.toml", "epsilon = 1", "epsilon = 0", "evaluate.epsilon was 1.0 and is now 0"),
        (CELL, '"step":200,"score":', '"step":200,"score":9,"mean_q":', "do not match its records"),
        (CELL, '"step":100,"score"', '"step":150,"score"', "do not match its records"),
        (CELL, '"study-cell",', '"study-cell"', "is not JSON"),
        (CELL, '"steps":200', '"steps":207', "line 2 was changed after it was written"),
    ],
)
def test_a_committed_cell_is_never_replaced(clone, db, file, old, new, message):
    Path("study.toml").write_text(TABLES)
    changed = unpacked(Path(file)).replace(old.encode(), new.encode())
    Path(file).write_bytes(lzma.compress(changed) if file == CELL else changed)
    before = contents(Path())
    result = run_cli("study", "study.toml", "--db", db)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert before == contents(Path())


@pytest.mark.parametrize("kept", [0, 5, 900, -1])
def test_a_cell_cut_short_is_named_and_nothing_is_imported(clone, tmp_path, db, kept):
    CELL.write_bytes(CELL.read_bytes()[:kept])
    for result in (run_study(tmp_path, db, TABLES), run_cli("runs", "import", "study", "--db", db)):
        assert (result.exit_code, "is not a whole xz file" in result.stderr) == (2, True)
    assert not db.exists()


def test_a_bundle_that_unpacks_past_the_limit_is_refused(clone, db, monkeypatch):
    monkeypatch.setattr("evalsvc.store.bundle.MAX_EVIDENCE_BYTES", len(unpacked(CELL)) - 1)
    result = run_cli("runs", "import", CELL, "--db", db)
    assert (result.exit_code, "unpacks to over" in result.stderr) == (2, True)


@pytest.mark.long
def test_a_cluster_gives_the_local_results_and_a_risk_shares_its_training(tmp_path, db):
    from tests.service.processes import Cluster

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
    assert "CartPole-v1/qr-cvar/seed-1: The loss" in (tmp_path / "study/summary.md").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[1, 2]", "[1, 1]", "twice"),
        ("seeds", "seed", "seeds"),
        ('risk = "cvar:0.25"', 'envs = ["Acrobot-v1"]', "must list some of"),
        ('risk = "cvar:0.25"', "seeds = [3]", "seeds must list some of [1, 2]"),
        ('risk = "cvar:0.25"', "evaluate = 3", "evaluate is a table"),
        ('risk = "cvar:0.25"', "evaluate.simulations = 3", "for an agent that plans"),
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
def test_the_committed_cells_give_the_committed_results(file, tmp_path):
    folder = file.with_suffix("")
    cells = [read_cell(folder, cell) for cell in read_study(file, tmp_path).cells]
    rows = [row for cell in cells for row in cell.rows]
    assert results_csv(rows) == (folder / "results.csv").read_text()


def test_a_studys_runs_verify_and_go_in_a_report(tmp_path, db):
    assert run_study(tmp_path, db, TABLES).exit_code == 0
    verified = run_cli("verify", "latest", "--db", db)
    assert verified.exit_code == 0 and "plays the same episodes again" in verified.stdout
    page = ("-o", tmp_path / "page.html", "--db", db)
    assert run_cli("report", "--all", *page).exit_code == 0
    assert "Evaluate it again: evalsvc evaluate" in run_cli("report", "latest", *page).stderr


def test_a_cell_is_not_reused_once_its_id_names_another_environment(clone, db, monkeypatch):
    grid = gym.spec("evalsvc/GridWorld-v0")
    wrappers = (gym.wrappers.OrderEnforcing.wrapper_spec(),)
    monkeypatch.setitem(gym.registry, grid.id, replace(grid, additional_wrappers=wrappers))
    result = run_study(Path.cwd(), db, TABLES)
    assert (result.exit_code, "env_identity was None" in result.stderr) == (2, True)


def test_a_cell_is_not_reused_once_its_environments_data_has_changed(clone):
    Path("study.toml").write_text(TABLES)
    cell, data = read_study(Path("study.toml"), Path("runs")).cells[0], Path("prices.csv")
    data.write_text("1")
    finished = read_cell(Path("study"), cell)
    last = finished.runs[-1].model_copy(update={"data_files": {data.name: file_sha256(data)}})
    write_cell(
        Path("study"), cell, Finished([*finished.evidence[:-1], Evidence.of(last)], finished.rows)
    )
    assert read_cell(Path("study"), cell)
    data.write_text("2")
    with pytest.raises(BadInput, match=r"before prices\.csv changed"):
        read_cell(Path("study"), cell)
