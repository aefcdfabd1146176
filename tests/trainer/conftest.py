import itertools

import pytest
from evalsvc_trainer.training import train

TINY = {
    "env": "CartPole-v1",
    "algo": "dqn",
    "steps": 200,
    "checkpoints": 2,
    "hidden": (12, 12),
    "batch_size": 8,
    "warmup": 40,
    "games": 3,
    "round_steps": 16,
    "target_every": 50,
}


@pytest.fixture
def tiny():
    """Settings that learn nothing, quickly."""
    return dict(TINY)


@pytest.fixture
def quick_train(tmp_path, db):
    folders = (tmp_path / f"run-{index}" for index in itertools.count())
    return lambda out=None, **settings: train(out or next(folders), db=db, **TINY | settings)
