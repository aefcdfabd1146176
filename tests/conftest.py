import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, settings

from evalsvc.rollout.local import LocalPool
from evalsvc.runtime.gpu import first_gpu
from evalsvc.store.store import Store
from tests.store import samples

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes already fill the cores
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture
def db(tmp_path):
    return tmp_path / "evidence" / "evalsvc.duckdb"


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """A store and one worker that a module's tests share: `prepare(path, options, *warm)`."""
    with LocalPool(1) as pool:
        yield Store(tmp_path_factory.mktemp("warm") / "evalsvc.duckdb"), pool


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """Shared, so for reading only: three runs, a training run and a failed gate."""
    store = Store(tmp_path_factory.mktemp("filled") / "evalsvc.duckdb")
    for number in (1, 2, 3):
        run = samples.run(number, run_id=f"abc{number}{'0' * 12}")
        store.commit(run, samples.episodes(seed=number))
    store.commit(samples.training())
    store.commit(samples.verdict(run))
    return store


@pytest.fixture
def store(filled, db):
    """A copy of `filled` to change."""
    shutil.copytree(filled.db.parent, db.parent)
    return Store(db)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("evalsvc.store.database.WRITE_PATIENCE_SECONDS", 0.1)


def pytest_collection_modifyitems(config, items):
    if not config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if item.get_closest_marker("cuda") and first_gpu() is None:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU is visible"))
