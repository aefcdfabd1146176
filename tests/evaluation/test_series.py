"""A folder's checkpoints overlap, and each run is what it would be alone."""

import shutil

import numpy as np

import evalsvc
from evalsvc.api.evaluate import Failure
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.spec.options import EvaluateOptions
from tests.support import ROOT, random_checkpoint, random_weights, save_checkpoint, small_network


def test_overlapped_runs_come_in_order_and_equal_those_played_alone(tmp_path, db, warm):
    paths = [random_checkpoint(tmp_path / f"step-{step}.pt", seed=step) for step in range(7)]
    shutil.copy(ROOT / "examples/cartpole.pt", paths[1])
    shutil.copy(paths[1], paths[2])
    paths[3].write_bytes(b"cut off")
    overflows = random_weights(small_network())
    for array in overflows.arrays.values():
        array[...] = np.abs(array) * 1e30
    save_checkpoint(paths[5], overflows)
    in_play, most = set(), 0

    def count(progress):
        nonlocal most
        (in_play.discard if progress.episodes_done == progress.episodes else in_play.add)(
            progress.name
        )
        most = max(most, len(in_play))

    found = list(evalsvc.evaluate_many([tmp_path], db=db, workers=2, progress=count, device="cpu"))
    assert [isinstance(one, Failure) for one in found] == [step in (3, 5) for step in range(7)]
    assert "NaN or infinite" in found[5].message and most > 1
    assert found[2].runtime.episodes_reused == 30
    for step in (0, 1, 4, 6):
        options = EvaluateOptions(device="cpu")
        alone = record(prepare(paths[step], options, *warm), options.seeds, warm[0])
        run = found[step]
        assert (run.episodes, run.gap, run.parity) == (alone.episodes, alone.gap, alone.parity)
        assert run.runtime.steps_per_second > 0
