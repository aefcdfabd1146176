import os

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # a test may import ONNX Runtime before evalsvc
os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes already fill the cores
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


def pytest_collection_modifyitems(config, items):
    from evalsvc.runtime.gpu import first_gpu

    if not config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("long")]
    for item in items:
        if item.get_closest_marker("cuda") and first_gpu() is None:
            item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU is visible"))
