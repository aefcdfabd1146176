"""A gate as a test: `pytest examples/test_checkpoint.py`."""

from pathlib import Path

from evalsvc.testing import assert_gate

CHECKPOINT = Path(__file__).with_name("cartpole.pt")


def test_the_fp16_model_is_safe_to_ship(tmp_path):
    assert_gate(
        CHECKPOINT,
        precision="fp16",
        max_drop="10%",
        min_agreement=0.9,
        db=tmp_path / "evalsvc.duckdb",
    )
