import pytest

from tests.service.processes import Server
from tests.support import ROOT, random_checkpoint

LIMITS = ("--max-upload-mb", 1, "--max-queue", 3, "--max-episodes", 5000, "--sql-seconds", 99)


@pytest.fixture(scope="session")
def agent():
    return ROOT / "examples" / "cartpole.pt"


@pytest.fixture(scope="session")
def slow_job(tmp_path_factory):
    """A checkpoint and fields for a job that plays for minutes, and finishes episodes early."""
    path = tmp_path_factory.mktemp("slow") / "slow.pt"
    return random_checkpoint(path, "ALE/Breakout-v5"), {"episodes": 5000, "max_steps": 100}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    db = tmp_path_factory.mktemp("server") / "evalsvc.duckdb"
    with Server(db, "--workers", 1, *LIMITS) as server:
        yield server


@pytest.fixture(scope="session")
def run_id(server, agent):
    job = server.finished(server.start(agent, episodes=4, max_steps=60, seed=3))
    assert job["state"] == "done", job
    return job["run_id"]
