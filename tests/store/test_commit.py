import hashlib
import json
import shutil
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import duckdb
import numpy as np
import pytest

from evalsvc.store.evidence import read_evidence
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound
from tests.store import samples
from tests.store.outside import contents, stock, whole_runs
from tests.support import ROOT


@pytest.mark.parametrize("batch_bytes", [1, 1 << 20])
def test_a_stock_client_reads_back_every_bit(db, monkeypatch, batch_bytes):
    monkeypatch.setattr("evalsvc.store.states.BATCH_BYTES", batch_bytes)
    run, episodes = samples.run(count=3), list(samples.episodes(count=3))
    receipt = Store(db).commit(run, iter(episodes))
    expected = [
        (
            run.run_id,
            analysed.index,
            step,
            episode.actions[step],
            episode.rewards[step],
            episode.value[step],
            (episode.q[step] - episode.value[step]).tolist(),
            episode.q[step].tolist(),
            None if np.isnan(analysed.mc_return[step]) else analysed.mc_return[step],
            episode.raw_advantage[step].tolist(),
        )
        for analysed in episodes
        for episode in [analysed.episode]
        for step in range(episode.steps)
    ]
    rows = stock(db, "FROM states ORDER BY episode, step")
    assert [row[:10] for row in rows] == expected
    assert duckdb.connect().read_parquet(str(receipt.states_file)).fetchall() == rows
    assert receipt.taken_in


def test_evidence_files_are_what_the_store_holds(db, tmp_path):
    store = Store(db, tmp_path / "elsewhere")
    receipt = store.commit(samples.run(), samples.episodes())
    assert receipt.evidence_file.parent == tmp_path / "elsewhere"
    assert read_evidence(receipt.evidence_file) == receipt.record == store.run("latest")
    [(document,)] = stock(db, "SELECT document FROM records")
    assert json.loads(document) == json.loads(receipt.evidence_file.read_text())
    parquet = hashlib.sha256(receipt.states_file.read_bytes()).hexdigest()
    assert receipt.record.states_sha256 == parquet
    assert store.find("latest").evidence_file == receipt.evidence_file


def test_distributions_come_back_as_arrays(db):
    store, (_, second) = Store(db), samples.episodes(atoms=4)
    store.commit(samples.run(), samples.episodes(atoms=4))
    states = store.states("latest", episode=1)
    np.testing.assert_array_equal(states["distribution"], second.episode.distribution)
    np.testing.assert_array_equal(states["return_p95"], second.return_summary[:, 3])
    assert "raw_advantage" not in states
    assert np.isnan(store.states("latest")["mc_return"]).nonzero()[0].tolist() == [3, 4]
    assert len(store.states("latest", episode=9)["step"]) == 0


def test_columns_hold_the_records_fields(filled):
    assert stock(
        filled.db,
        "SELECT path, train_steps, score_mean, score_ci_low, overestimation_gap, gap_coverage, "
        "episodes, steps, peak_ram_bytes, peak_vram_bytes, feature_rank, phase_seconds['export'] "
        "FROM runs JOIN checkpoints USING (checkpoint_id) WHERE run_id LIKE 'abc2%'",
    ) == [("out/step-00000002.pt", 2000, 2.1, 1, 0.25, 0.8, 2, 10, 5 * 10**9, None, 17, 0.25)]
    assert stock(filled.db, "SELECT step, updates FROM training_curves") == [
        (500, 125),
        (1000, 250),
    ]
    assert stock(filled.db, "SELECT rule, outcome, alpha FROM verdict_rules") == [
        ("min-score", "fail", 0.05),
        ("max-error", "pass", None),
    ]


def test_a_checkpoint_has_one_row_however_often_it_ran(store):
    moved = samples.run(2).checkpoint.model_copy(update={"path": "moved.pt"})
    store.commit(samples.run(9, checkpoint=moved))
    paths = stock(store.db, "SELECT path FROM checkpoints ORDER BY train_steps")
    assert paths == [("out/step-00000001.pt",), ("moved.pt",), ("out/step-00000003.pt",)]


def test_times_are_utc(db):
    Store(db).commit(
        samples.run(created_at=datetime(2026, 5, 1, 9, tzinfo=timezone(timedelta(hours=9))))
    )
    assert stock(db, "SELECT created_at FROM runs") == [(datetime(2026, 5, 1, 0),)]


def test_a_run_is_named_by_id_prefix_or_latest(filled):
    assert filled.run("abc2").score.median == filled.run(" ABC20 ").score.median == 2
    assert filled.run("latest").score.median == 3
    with pytest.raises(BadInput, match="more than one"):
        filled.run("abc")
    for nameless in (" ", "\udcff"):
        with pytest.raises(BadInput, match="names no run"):
            filled.run(nameless)
    for unknown in ("%", "abc4", "' OR ''='", filled.find("latest", "gate").evidence.id):
        with pytest.raises(NotFound, match="has no run"):
            filled.run(unknown)


@pytest.mark.parametrize("name", ["seed=3/a [1]*/it's é.duckdb", "runs.duckdb", "md:store.json"])
def test_odd_paths_and_text_stay_what_they_are(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("evalsvc.store.states.BATCH_BYTES", 1)
    text = "'); DROP TABLE runs; -- \" \\ \n 雪"
    store = Store(name)
    for _ in range(2):
        store.commit(samples.run(command=text), samples.episodes())
    assert store.query("SELECT DISTINCT command FROM runs").rows == [(text,)]
    assert whole_runs(tmp_path / name) == 2


def test_a_copy_of_the_file_alone_answers(filled, tmp_path):
    copy = shutil.copy(filled.db, tmp_path / "copy.duckdb")
    assert whole_runs(copy) == 3
    assert Store(copy).states("abc1")["q"].shape == (10, 3)
    assert list(tmp_path.iterdir()) == [copy]


def test_a_failure_among_the_states_leaves_nothing(store):
    def broken():
        yield from samples.episodes()
        raise KeyboardInterrupt

    before = contents(store.db.parent)
    with pytest.raises(KeyboardInterrupt):
        store.commit(samples.run(), broken())
    assert contents(store.db.parent) == before


@pytest.mark.parametrize("make", [lambda db: db.touch(), lambda db: duckdb.connect(db).close()])
def test_an_empty_file_or_database_becomes_a_store(tmp_path, make):
    make(db := tmp_path / "new.duckdb")
    Store(db).commit(samples.run(), samples.episodes())
    assert whole_runs(db) == 1


def test_committing_imports_nothing_heavy(db):
    script = (
        "import sys; from evalsvc.store.store import Store; from tests.store import samples as s\n"
        "Store(sys.argv[1]).commit(s.run(), s.episodes())\n"
        "assert not {'pandas', 'pyarrow', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, db], cwd=ROOT, check=True)
