"""Accepted jobs outlast their own processes and the server."""

import json
import random
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from evalsvc.service.jobs.folders import JobFolders
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from tests.service.processes import Server, all_gone, descendants, until
from tests.support import ROOT

VERSION_1 = ROOT / "tests" / "service" / "jobs-version-1"
TOKEN = "a-token-of-our-own"
PARTIAL_RUNS = """
    SELECT count(*) FROM runs r
    WHERE episodes != (SELECT count(*) FROM episodes e WHERE e.run_id = r.run_id)
       OR steps != (SELECT count(*) FROM states s WHERE s.run_id = r.run_id)"""


def kill(server):
    processes = descendants(server.process)
    server.process.kill()
    server.process.wait()
    until(lambda: all_gone(processes))


def test_a_killed_job_and_a_killed_server_lose_nothing(db, agent, slow_job):
    checkpoint, fields = slow_job
    with Server(db, "--workers", 1, token=TOKEN) as server:
        assert TOKEN not in server.log.read_text()
        first = server.start(checkpoint, **fields | {"episodes": 64})
        second = server.start(agent, episodes=1)
        server.playing(first)
        kill(server)
    with Server(db, "--workers", 1, token=TOKEN) as server:
        [process] = until(psutil.Process(server.process.pid).children)
        process.kill()
        jobs = [server.finished(first), server.finished(second)]
        assert [(job["state"], job["crashes"]) for job in jobs] == [("done", 1), ("done", 0)]
        run = server.http.get(f"/api/runs/{jobs[0]['run_id']}").json()
        assert len(run["episodes"]) == 64
        assert run["runtime"]["episodes_reused"] > 0
        third = server.start(checkpoint, **fields)
        processes = until(lambda: descendants(server.process))
    assert server.process.returncode == 0
    until(lambda: all_gone(processes))
    states = {job.job_id: job.state for job in JobFolders(Store(db).files / "jobs").load()}
    assert states == {first: "done", second: "done", third: "queued"}


def test_a_job_that_always_dies_fails_and_the_server_goes_on(server, agent):
    job = server.start(agent)

    def killed_to_the_end():
        for process in psutil.Process(server.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return server.job(job)["finished_at"]

    until(killed_to_the_end)
    assert server.job(job)["state"] == "failed"
    assert "crashed 3 times" in server.job(job)["message"]


def test_version_1_jobs_load_and_a_newer_one_is_refused_untouched(tmp_path):
    folders = JobFolders(shutil.copytree(VERSION_1, tmp_path / "jobs"))
    (folders.root / "cut-off" / "uploads").mkdir(parents=True)
    [job] = folders.load()
    assert (job.kind, job.state, job.options["min_score"]) == ("gate", "queued", 400)
    assert not (folders.root / "cut-off").exists()
    record = folders.root / job.job_id / "job.json"
    newer = json.dumps(json.loads(record.read_text()) | {"format_version": 3})
    record.write_text(newer)
    with pytest.raises(BadInput, match="newer evalsvc"):
        folders.load()
    assert record.read_text() == newer


@pytest.mark.long
def test_fifteen_seeded_kills_of_the_server(db, agent):
    moments, accepted = random.Random(0), []
    for number in range(15):
        with Server(db, "--workers", 1) as server:
            if all(server.job(job)["finished_at"] for job in accepted):
                accepted.append(server.start(agent, episodes=100, seed=1000 * number))
            if moments.random() < 0.7:
                until(lambda: (job := server.job(accepted[-1]))["progress"] or job["finished_at"])
            time.sleep(moments.uniform(0, 3))
            kill(server)
        if db.exists():
            assert Store(db).query(PARTIAL_RUNS).rows == [(0,)]
    with Server(db) as server:
        assert {server.finished(job)["state"] for job in accepted} == {"done"}
        assert server.sql(PARTIAL_RUNS).json()["rows"] == [[0]]
