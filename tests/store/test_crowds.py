"""Whole `evalsvc` processes: many at once, killed, and on a disk that fills."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from evalsvc.api.runs import list_runs
from tests.service.processes import Server, until
from tests.store.outside import held, stock, whole_runs
from tests.support import random_checkpoint, run_cli

pytestmark = pytest.mark.long

EVALSVC = [sys.executable, "-m", "evalsvc"]
SHARDS = "*.files/cache/*/*.safetensors"
TRACES = "SELECT DISTINCT seed, trace_sha256 FROM episodes ORDER BY seed"


def start(*words, **options):
    command = [*EVALSVC, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def finish(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    return json.loads(out), err


def test_twenty_evaluations_beside_a_server_and_a_reader(store, tmp_path):
    files = [random_checkpoint(tmp_path / f"{n}.pt", seed=n) for n in range(20)]
    flags = ("--episodes", 3, "--workers", 1, "--json", "--db", store.db)
    with Server(store.db) as server:

        def listed():
            return {run["run_id"] for run in server.http.get("/api/runs").json()["runs"]}

        with held(store.db):
            processes = [start("evaluate", file, *flags) for file in files]
            until(lambda: sum(process.poll() is not None for process in processes) >= 3, 900)
            assert len(listed()) == 3
        results = [finish(process) for process in processes]
        assert sum("held open" in warning for _, warning in results) >= 3
        until(lambda: listed() >= {run["run_id"] for run, _ in results})
    assert whole_runs(store.db) == 3 + 20


@pytest.mark.parametrize("batch", range(7))
def test_kill_9_of_the_command_or_a_worker(db, tmp_path, batch):
    """35 moments; `test_durability.py` has 15 more, of the server."""
    # Never reaching the flag, each episode is 200 steps, so that play takes a while.
    checkpoint = random_checkpoint(tmp_path / "a.pt", "MountainCar-v0")
    moments = random.Random(batch)

    def evaluate(seed):
        flags = ("--episodes", 60, "--seed", seed, "--workers", 2, "--json", "--db", db)
        return start("evaluate", checkpoint, *flags, start_new_session=True)

    began = time.monotonic()
    finish(evaluate(0))
    duration = time.monotonic() - began
    for kill in range(1, 6):
        before = set(db.parent.glob(SHARDS))
        with evaluate(1000 * kill) as process:
            time.sleep(moments.uniform(0.05, 1) * duration)
            workers = psutil.Process(process.pid).children(recursive=True)
            with suppress(psutil.NoSuchProcess):
                (moments.choice(workers) if workers and (batch + kill) % 2 else process).kill()
            _, err = process.communicate(timeout=120)
        assert "Traceback" not in err
        until(lambda: not _living_in_session(process.pid))
        finished = len(set(db.parent.glob(SHARDS)) - before)
        whole_runs(db)
        run, _ = finish(evaluate(1000 * kill))
        assert run["runtime"]["episodes_reused"] == finished
        print(kill, process.returncode, finished)
    assert len(list_runs(db)) == whole_runs(db) >= 6
    assert len(stock(db, TRACES)) == 6 * 60


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("existing", [False, True])
def test_a_really_full_disk_at_each_stage(small_disk, tmp_path, existing):
    checkpoint = random_checkpoint(tmp_path / "a.pt", "MountainCar-v0")
    db = small_disk / "evidence" / "evalsvc.duckdb"
    words = ("evaluate", checkpoint, "--episodes", 8, "--workers", 1, "--db", db)
    statuses = set()
    for free_kib in (0, 8, 40, 100, 140, 180, 300, 600, 1100, 4000):
        shutil.rmtree(db.parent, ignore_errors=True)
        if existing:
            run_cli(*words, "--seed", 100)
        filler = small_disk / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 1024 * free_kib))
        result = run_cli(*words)
        statuses.add(result.exit_code)
        stored = whole_runs(db) if db.exists() else 0
        assert stored == existing + (result.exit_code == 0)
        print(free_kib, result.stderr[:150])
        filler.unlink()
        assert run_cli(*words).exit_code == 0
        assert whole_runs(db) > stored
    assert statuses == {0, 4}


def _living_in_session(session):
    living = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == session and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living
