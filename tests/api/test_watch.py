import json
import os
import shutil
import threading
from contextlib import closing

import pytest

from evalsvc.api.arrivals import Arrivals
from evalsvc.api.evaluate import Failure, evaluate
from evalsvc.api.watch import watch
from evalsvc.system.files import file_sha256
from tests.store.outside import contents, held, stock, whole_runs
from tests.support import ROOT, random_checkpoint, run_cli


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "out").mkdir()
    return folder


@pytest.fixture
def once(folder, db):
    def run(*flags):
        words = ("--once", "--settle", 0, "--workers", 1, "--json", "--db", db)
        result = run_cli("watch", folder, *words, *flags)
        return result, [json.loads(line) for line in result.stdout.splitlines()]

    return run


def test_a_restart_does_only_what_is_new(folder, db, once):
    first = random_checkpoint(folder / "step-00000009.pt", seed=1)
    random_checkpoint(folder / "step-00000010.pt", seed=2)
    result, runs = once("--episodes", 2)
    assert result.exit_code == 0
    assert runs[0]["checkpoint"]["checkpoint_id"] == file_sha256(first)
    assert len(runs) == 2

    shutil.copy(first, folder / "best.pt")
    later = random_checkpoint(folder / "more" / "step-00000011.pt", seed=3)
    result, runs = once("--episodes", 2)
    assert [run["checkpoint"]["path"] for run in runs] == [str(later)]
    assert result.stderr.count("done before") == 3
    assert whole_runs(db) == 3


def test_other_options_or_an_edited_spec_are_new_work(folder, once):
    random_checkpoint(folder / "a.pt")
    once("--episodes", 2)
    assert len(once("--episodes", 3)[1]) == 1
    (folder / "a.toml").write_text("gamma = 0.5")
    assert [run["training"]["gamma"] for run in once("--episodes", 3)[1]] == [0.5]
    assert once("--episodes", 3)[1] == []


def test_a_result_that_still_waits_is_not_repeated(folder, once, store, impatient):
    random_checkpoint(folder / "a.pt")
    with held(store.db):
        assert len(once("--episodes", 2)[1]) == 1
        assert once("--episodes", 2)[1] == []


def test_a_store_that_cannot_be_read_is_waited_for_quietly(folder, store, monkeypatch, caplog):
    random_checkpoint(folder / "a.pt")
    monkeypatch.setattr("evalsvc.store.sharing.MAX_COPIED_BYTES", 0)
    with held(store.db, read_only=False) as shell:
        threading.Timer(1, shell.stdin.close).start()
        with closing(watch(folder, settle=0, episodes=1, db=store.db)) as results:
            assert next(results).checkpoint.path.endswith("a.pt")
    assert caplog.text.count("Waiting to learn") <= 1


def test_a_failed_gate_stays_failed_after_a_restart(folder, db, once):
    random_checkpoint(folder / "a.pt")
    result, [verdict] = once("--episodes", 2, "--sql", "SELECT false")
    assert (result.exit_code, verdict["outcome"]) == (1, "fail")
    result, again = once("--episodes", 2, "--sql", "SELECT false")
    assert (result.exit_code, again) == (1, [])
    assert once("--episodes", 2, "--max-error", 1e-3)[0].exit_code == 0
    assert stock(db, "SELECT count(*) FROM verdicts") == [(2,)]


def test_a_bad_file_stops_nothing_and_is_read_again_when_whole(folder, tmp_path, db):
    whole = random_checkpoint(tmp_path / "whole.pt").read_bytes()
    slow = folder / "slow.pt"
    slow.write_bytes(whole[: len(whole) // 2])
    with closing(watch(folder, settle=0, episodes=2, workers=1, db=db)) as results:
        assert isinstance(next(results), Failure)
        assert not db.parent.exists()
        slow.write_bytes(whole)
        assert next(results).checkpoint.checkpoint_id == file_sha256(slow)
        random_checkpoint(slow, seed=5)
        assert next(results).checkpoint.checkpoint_id == file_sha256(slow)
    assert whole_runs(db) == 2


def test_a_file_is_not_offered_until_it_has_stood_still(folder, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("evalsvc.api.arrivals.time.monotonic", lambda: clock[0])
    (folder / "store.duckdb.files" / "models").mkdir(parents=True)
    for name in ("store.duckdb.files/models/kept.onnx", ".hidden.pt", "log.txt", "a.pt.tmp"):
        (folder / name).write_bytes(b"other")
    arrivals, offered = Arrivals(folder, settle_seconds=2), []
    for clock[0] in range(9):
        if clock[0] < 4:
            with (folder / "a.pt").open("ab") as file:
                file.write(b"more")
        offered += [(clock[0], path.name) for path in arrivals.ready()]
    assert offered == [(5, "a.pt")]


def test_a_folder_that_appears_soon_is_followed(tmp_path, db):
    random_checkpoint(tmp_path / "hidden" / "a.pt")
    threading.Timer(0.3, os.rename, [tmp_path / "hidden", tmp_path / "late"]).start()
    with closing(watch(tmp_path / "late", settle=0, episodes=1, db=db)) as results:
        assert next(results).checkpoint.path.endswith("a.pt")


def test_nothing_to_watch_is_bad_input(folder, db, once):
    assert "no checkpoints" in once()[0].stderr
    folder.rmdir()
    result, _ = once()
    assert (result.exit_code, db.parent.exists()) == (2, False)


def test_evidence_names_files_as_they_were_given(folder, tmp_path, monkeypatch):
    random_checkpoint(folder / "a.pt")
    random_checkpoint(tmp_path / "old.pt", seed=1)
    (tmp_path / "spec.toml").write_text("gamma = 0.5")
    (tmp_path / "gate.toml").write_text('baseline = "old.pt"\nmax_drop = "10%"')
    monkeypatch.chdir(tmp_path)
    words = ("--config", "gate.toml", "--spec", "spec.toml", "--episodes", 4, "--workers", 1)
    run_cli("watch", "out", "--once", "--settle", 0, "--evidence", "ci", *words)
    records = stock("evidence/evalsvc.duckdb", "SELECT kind, evidence_file, document FROM records")
    assert sorted(kind for kind, *_ in records) == ["evaluation", "evaluation", "gate"]
    assert tmp_path.name not in str(records)
    assert not any(tmp_path.name.encode() in file for file in contents(tmp_path / "ci").values())


def test_a_gate_that_ended_with_no_verdict_is_run_again(folder, db, once):
    random_checkpoint(folder / "a.pt")
    for _ in range(2):
        assert once("--episodes", 2, "--sql", "SELECT nonsense")[0].exit_code == 2
    assert stock(db, "SELECT count(*) FROM verdicts") == [(0,)]


def test_a_file_replaced_during_its_gate_is_gated_as_it_now_is(folder, db):
    file = random_checkpoint(folder / "a.pt")
    first, times = file_sha256(file), file.stat()
    other = random_checkpoint(folder.parent / "other" / "a.pt", seed=1).read_bytes()
    rule = f"SELECT checkpoint_id = '{first}' FROM runs WHERE run_id = $run_id"
    outcomes = []
    for verdict in watch(folder, once=True, settle=0, episodes=2, workers=1, db=db, sql=rule):
        outcomes.append(verdict.outcome)
        if len(outcomes) == 1:
            file.write_bytes(other)
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert outcomes == ["pass", "fail"]


def test_a_baseline_replaced_by_an_older_file_is_a_new_gate(folder, tmp_path, once):
    baseline = shutil.copy(random_checkpoint(folder / "a.pt"), tmp_path / "baseline.pt")
    rules = ("--baseline", baseline, "--max-drop", 1, "--max-steps", 60)
    assert once(*rules)[0].exit_code == 0
    result, again = once(*rules)
    assert (result.exit_code, again) == (0, [])
    shutil.copy(ROOT / "examples" / "cartpole.pt", baseline)
    os.utime(baseline, (0, 0))
    assert once(*rules)[0].exit_code == 1


def test_a_file_is_not_gated_against_its_own_latest_run(folder, db, once):
    new = random_checkpoint(folder / "new.pt")
    for path in (ROOT / "examples" / "cartpole.pt", new):
        evaluate(path, episodes=2, max_steps=20, workers=1, db=db)
    result, _ = once("--baseline", "latest", "--max-drop", 1, "--episodes", 2, "--max-steps", 20)
    assert result.exit_code == 2
    assert "against itself" in result.stderr
