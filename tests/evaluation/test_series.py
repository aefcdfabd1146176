"""A folder's checkpoints overlap, and each run is what it would be alone."""

import shutil

import numpy as np
import pytest

import evalsvc
from evalsvc.api.evaluate import Failure
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.rollout.open_pool import open_pool
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from tests.support import ROOT, random_checkpoint, random_weights, save_checkpoint, small_network


class InPlay:
    """Counts the checkpoints that play at once."""

    def __init__(self):
        self.names, self.most = set(), 0

    def __call__(self, progress):
        ended = progress.episodes_done == progress.episodes
        (self.names.discard if ended else self.names.add)(progress.name)
        self.most = max(self.most, len(self.names))


def assert_as_alone(run, path, warm, **settings):
    options = EvaluateOptions(device="cpu", **settings)
    alone = record(prepare(path, options, *warm), options.seeds, warm[0])
    for name in ("episodes", "gap", "parity", "diagnostics", "reproducible", "protocol_id"):
        assert getattr(run, name) == getattr(alone, name)
    assert run.runtime.steps_per_second > 0 and run.runtime.peak_ram_bytes > 0


def test_overlapped_runs_come_in_order_and_equal_those_played_alone(tmp_path, db, warm):
    paths = [random_checkpoint(tmp_path / f"step-{step}.pt", seed=step) for step in range(7)]
    shutil.copy(ROOT / "examples/cartpole.pt", paths[1])
    shutil.copy(paths[1], paths[2])
    paths[3].write_bytes(b"cut off")
    overflows = random_weights(small_network())
    for array in overflows.arrays.values():
        array[...] = np.abs(array) * 1e30
    save_checkpoint(paths[5], overflows)
    count = InPlay()
    found = list(evalsvc.evaluate_many([tmp_path], db=db, workers=2, progress=count, device="cpu"))
    assert [isinstance(one, Failure) for one in found] == [step in (3, 5) for step in range(7)]
    assert "NaN or infinite" in found[5].message and count.most > 1
    assert found[2].runtime.episodes_reused == 30
    for step in (0, 1, 4, 6):
        assert_as_alone(found[step], paths[step], warm)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("ALE/Pong-v5", {"episodes": 2, "max_steps": 30}),
        ("CartPole-v1", {"episodes": 12, "env_factory": "tests.rollout.unruly:draws_globally"}),
    ],
)
def test_atari_and_the_users_own_env_overlap_too(tmp_path, db, warm, env, settings):
    paths = [random_checkpoint(tmp_path / f"step-{step}.pt", env, step) for step in range(4)]
    count = InPlay()
    runs = evalsvc.evaluate_many(paths, db=db, workers=2, progress=count, device="cpu", **settings)
    taken = [next(runs) for _ in range(3)]
    runs.close()
    assert count.most > 1
    for run, path in zip(taken, paths, strict=False):
        assert_as_alone(run, path, warm, **settings)
    # The last was under way, but nobody asked for it.
    stored = Store(db).query("SELECT run_id FROM runs ORDER BY created_at").rows
    assert stored == [(run.run_id,) for run in taken]


def test_only_many_checkpoints_get_more_workers_than_episodes(monkeypatch):
    monkeypatch.setattr("evalsvc.rollout.open_pool.usable_cores", lambda: 64)
    monkeypatch.setattr("evalsvc.rollout.open_pool.LocalPool", lambda workers, _: workers)
    options = EvaluateOptions(episodes=30)
    assert (open_pool(options), open_pool(options, many=True)) == (30, 64)
