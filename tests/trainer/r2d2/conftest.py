import pytest


@pytest.fixture
def short():
    """Over the tiny settings: sequences short enough for episodes to hold several."""
    return {
        "env": "evalsvc/CartPoleNoVelocity-v0",
        "algo": "r2d2",
        "memory_units": 6,
        "sequence_length": 6,
        "sequence_overlap": 2,
        "burn_in": 3,
        "n_step": 2,
        "train_every": 16,
    }
