import shutil

import pytest

from evalsvc.store.store import Store
from tests.store import samples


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
def impatient(monkeypatch):
    monkeypatch.setattr("evalsvc.store.database.WRITE_PATIENCE_SECONDS", 0.1)
