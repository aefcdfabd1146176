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
from evalsvc.store.store import Store
from tests.service.processes import Server, until
from tests.store.outside import held, stock, whole_runs
from tests.support import random_checkpoint, run_cli

EVALSVC = [sys.executable, "-m", "evalsvc"]
EPISODES = 300
STAGES = ("start", "play", "worker", "staging", "evidence", "pending")
TRACES = "SELECT DISTINCT seed, trace_sha256 FROM episodes ORDER BY seed"


def start(*words, **options):
    command = [*EVALSVC, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes | options)


def finish(process):
    out, err = process.communicate(timeout=900)
    assert process.returncode == 0, err
    return json.loads(out), err


@pytest.mark.parametrize("writers", [4, pytest.param(20, marks=pytest.mark.long)])
def test_many_evaluations_beside_a_server_and_a_reader(store, tmp_path, writers):
    files = [random_checkpoint(tmp_path / f"{n}.pt", seed=n) for n in range(writers)]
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
    assert whole_runs(store.db) == 3 + writers


@pytest.mark.long
@pytest.mark.parametrize("batch", range(6))
def test_kill_9_of_the_command_or_a_worker(db, tmp_path, batch):
    """36 moments; `test_durability.py` has 15 more, of the server.

    Each is a seeded delay after a stage of the work begins, so that none depends on speed.
    """
    checkpoint, moments = random_checkpoint(tmp_path / "a.pt"), random.Random(batch)
    files = Store(db).files

    def shards():
        return len(list(files.glob("cache/*/*.safetensors")))

    def begun(stage, process, episodes):
        if stage == "start":
            return psutil.Process(process.pid).children()
        if stage in ("play", "worker"):
            return shards() >= episodes
        pattern = "staging/*/record.json" if stage == "evidence" else f"{stage}/*"
        return set(files.glob(pattern)) - left_over

    for number, stage in enumerate(moments.sample(STAGES, len(STAGES))):
        words = ("evaluate", checkpoint, "--episodes", EPISODES, "--seed", 1000 * number)
        words += ("--epsilon", 0.5, "--workers", 2, "--json", "--db", db)
        before, left_over = shards(), set(files.glob("staging/**/*"))
        episodes = before + moments.randint(1, EPISODES // 2)
        with start(*words, start_new_session=True) as process:
            while process.poll() is None and not begun(stage, process, episodes):
                time.sleep(0.005)
            time.sleep(moments.uniform(0, 0.01 if stage in ("play", "worker", "evidence") else 0.1))
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
                (moments.choice(family) if family and stage == "worker" else process).kill()
            _, err = process.communicate(timeout=900)
        assert "Traceback" not in err
        assert stage != "worker" or process.returncode == 0, err
        until(lambda: not _living_in_session(process.pid))
        finished, stored = shards() - before, whole_runs(db) if db.exists() else 0
        again = json.loads(run_cli(*words).stdout)
        assert again["runtime"]["episodes_reused"] == finished
        assert whole_runs(db) > stored
        print(f"{stage}: exit {process.returncode}, {finished} episodes reused; {err.strip()}")
    assert len(list_runs(db)) == whole_runs(db)
    assert len(stock(db, TRACES)) == len(STAGES) * EPISODES


@pytest.mark.long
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
