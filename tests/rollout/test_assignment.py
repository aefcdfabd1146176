"""The scheduler's rule, on workers that only listen."""

from collections import deque
from pathlib import Path
from unittest.mock import Mock

import pytest

from evalsvc.rollout.assignment import Assignment, Work, assign


def seeds(name, count, workers, batch_size):
    size = {"batch_size": batch_size, "workers": workers}
    return Work(message=b"", step_timeout=1, folder=Path(name), seeds=deque(range(count)), **size)


@pytest.mark.parametrize(
    ("checkpoints", "held"),
    [(1, [3, 3, 3, 3]), (2, [6, 6, 6, 6]), (9, [6, 6, 6, 6])],
)
def test_batches_are_as_full_as_leaves_no_worker_idle(checkpoints, held):
    queue = [seeds(str(number), 12, workers=4, batch_size=8) for number in range(checkpoints)]
    workers = [Assignment(Mock()) for _ in range(4)]
    assign(queue, workers)
    assert [len(worker.seeds) for worker in workers] == held


def test_the_first_worker_to_fall_idle_leaves_half_of_the_last_checkpoint():
    early, late = workers = [Assignment(Mock()) for _ in range(2)]
    late.folder, late.seeds = Path("first"), {29: seeds("first", 0, 2, 128)}
    assign(queue := [seeds("last", 30, 2, 128)], workers)
    late.seeds.clear()
    assign(queue, workers)
    assert (len(early.seeds), len(late.seeds), queue) == (16, 14, [])
