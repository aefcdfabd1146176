"""Many users of one store, crashes and full disks."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

from evalsvc.api.runs import list_runs, take_in
from evalsvc.store.errors import StoreLocked
from evalsvc.store.evidence import read_evidence
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, MachineError
from tests.store import samples
from tests.store.outside import held, whole_runs
from tests.support import ROOT, run_cli

COMMIT_FOR_EVER = """
import sys
from evalsvc.store.store import Store
from tests.store import samples
print("ready", flush=True)
while True:
    receipt = Store(sys.argv[1]).commit(samples.run(steps=2000), samples.episodes(steps=2000))
    print(receipt.record.run_id, flush=True)
"""
COMMIT_UNDER_A_SIZE_LIMIT = """
import resource, sys
from evalsvc.system.errors import MachineError
from evalsvc.store.store import Store
from tests.store import samples
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    Store(sys.argv[1]).commit(samples.run(steps=20_000), samples.episodes(steps=20_000))
except MachineError as error:
    print(error)
"""


@pytest.mark.parametrize("read_only", [True, False])
def test_a_result_waits_out_an_open_shell(store, impatient, caplog, read_only):
    with held(store.db, read_only) as shell:
        receipt = Store(store.db).commit(samples.run(9), samples.episodes())
        assert not receipt.taken_in
        assert f"PID {shell.pid}" in caplog.text
        assert "1 finished result is safe" in caplog.text
        assert read_evidence(receipt.evidence_file) == store.run(receipt.record.run_id)
        assert store.states(receipt.record.run_id, 1)["q"].shape == (5, 3)
        count = "SELECT count(*) FROM run_states WHERE step < $step"
        assert store.query_states(receipt.record.run_id, count, {"step": 2}).rows == [(4,)]
        assert take_in(store.db) == 1
    assert whole_runs(store.db) == 3
    assert (
        run_cli("sql", "SELECT count(*) n FROM runs", "--db", store.db, "--csv").stdout == "n\n4\n"
    )
    assert whole_runs(store.db) == 4
    assert store.waiting() == []


def test_sql_beside_a_reader_says_what_it_cannot_see(store, impatient):
    with held(store.db):
        waiting = store.commit(samples.run(9), samples.episodes()).record
        result = run_cli("sql", "SELECT count(*) n FROM runs", "--db", store.db, "--csv")
        assert store.run("latest") == waiting
    assert result.stdout == "n\n3\n"
    assert "unseen by SQL" in result.stderr


def test_reading_goes_on_beside_a_shell_that_may_write(store, impatient, monkeypatch):
    with held(store.db, read_only=False) as shell:
        assert len(list_runs(store.db)) == 3
        assert run_cli("runs", "delete", "latest", "--db", store.db).exit_code == 4
        monkeypatch.setattr("evalsvc.store.sharing.MAX_COPIED_BYTES", 1000)
        with pytest.raises(StoreLocked, match=f"PID {shell.pid}"):
            list_runs(store.db)


def test_a_notebooks_own_connection_loses_nothing(store, impatient):
    with duckdb.connect(store.db, read_only=True):
        assert not store.commit(samples.run(9), samples.episodes()).taken_in
    assert len(list_runs(store.db)) == whole_runs(store.db) == 4


def test_threads_share_a_new_store(db):
    def work(number):
        run = Store(db).commit(samples.run(number), samples.episodes()).record
        return Store(db).run(run.run_id) == run and bool(list_runs(db))

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(work, range(6)))
    assert len(list_runs(db)) == whole_runs(db) == 6


def test_a_crash_just_after_the_transaction_adds_nothing_twice(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("evalsvc.store.pending.discard", lambda *_: None)
        store.commit(samples.run(9), samples.episodes())
    assert len(store.waiting()) == 1
    assert take_in(store.db) == 0
    assert whole_runs(store.db) == 4


def test_a_damaged_waiting_result_does_not_hold_up_others(store, impatient, caplog):
    with duckdb.connect(store.db, read_only=True):
        for number in (8, 9):
            store.commit(samples.run(number), samples.episodes())
    (store.waiting()[0] / "record.parquet").write_bytes(b"PAR1")
    assert take_in(store.db) == 0
    assert whole_runs(store.db) == 4
    assert "set-aside" in caplog.text


@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.long)])
def test_kill_9_in_a_commit_leaves_only_whole_runs(tmp_path, kills):
    moments = random.Random(kills)
    for kill in range(kills):
        if kill % 4 == 0:
            db, promised = tmp_path / f"{kill}" / "evalsvc.duckdb", set()
        command = [sys.executable, "-c", COMMIT_FOR_EVER, db]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as writer:
            assert writer.stdout.readline() == "ready\n"
            time.sleep(moments.uniform(0, 1.2))
            writer.kill()
            promised |= set(writer.stdout.read().split())
        assert writer.returncode == -signal.SIGKILL
        if db.exists():
            assert whole_runs(db) >= len(promised)
        assert promised <= {row.run_id for row in list_runs(db)}
        for file in db.parent.glob("*.json"):
            assert read_evidence(file).states_sha256
            assert file.with_suffix(".parquet").exists()


@pytest.mark.parametrize(("room", "finished"), [(0.01, False), (1.0, True)])
def test_a_disk_that_fills_leaves_a_store_that_opens(store, room, finished):
    """With more room, the result is saved and only the store cannot grow."""
    limit = int(store.db.stat().st_size * room)
    command = [sys.executable, "-c", COMMIT_UNDER_A_SIZE_LIMIT, store.db, str(limit)]
    assert "Free some space" in subprocess.check_output(command, cwd=ROOT, text=True)
    assert whole_runs(store.db) == 3
    assert list(store.files.glob("staging/*")) == []
    assert len(list_runs(store.db)) == whole_runs(store.db) == 3 + finished


def test_a_place_that_cannot_be_written_is_refused_early(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for db in (tmp_path, *(tmp_path / name / "a.duckdb" for name in ("file", "why?", "\udcff"))):
        with pytest.raises(BadInput, match="--db"):
            Store(db).check()
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(MachineError, match="read-only"):
        Store(tmp_path / "new" / "a.duckdb").commit(samples.run())
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]
