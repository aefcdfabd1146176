"""The CUDA path. `make gpu-check` runs these where there is a GPU."""

import itertools

import pytest

import evalsvc
from evalsvc.runtime.engine import CUDA_PROVIDER
from evalsvc.runtime.meters import VramReader
from evalsvc.runtime.session import open_session
from evalsvc.system.errors import MachineError
from tests.export.test_export import HEADS
from tests.rollout.test_rollout import assert_identical, play
from tests.support import random_checkpoint, run_cli


@pytest.mark.cuda
@pytest.mark.parametrize(("head", "dueling"), list(itertools.product(HEADS, [False, True])))
def test_every_head_runs_wholly_on_cuda_at_fp32_accuracy(tmp_path, db, head, dueling):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5", head=head, dueling=dueling)
    run = evalsvc.evaluate(path, device="cuda", episodes=4, max_steps=200, db=db)
    assert run.engine.provider == CUDA_PROVIDER
    assert run.parity.max_abs_error < 1e-5  # TF32 gives about 1e-3
    assert run.runtime.peak_vram_bytes > 0


@pytest.mark.cuda
@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_worker_count_changes_no_bit_on_cuda(tmp_path, db, epsilon):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5", dueling=True)
    options = {"device": "cuda", "episodes": 20, "max_steps": 200, "epsilon": epsilon}
    one = play(path, db, workers=1, **options)
    for workers in (2, 5):
        assert_identical(one, play(path, db, workers=workers, **options))


def test_a_provider_that_does_not_load_is_an_error_and_no_fallback(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_cli("export", random_checkpoint(tmp_path / "agent.pt"))
    with pytest.raises(MachineError, match="--device cpu"):
        open_session(tmp_path / "agent.onnx", CUDA_PROVIDER, fixed_batch=True)


class ScriptedGpu:
    def __init__(self):
        self.processes, self.used = {7: 100}, 100

    def bytes_by_process(self):
        return self.processes

    def bytes_in_use(self):
        return self.used


@pytest.mark.parametrize(
    ("processes", "expected"),
    [
        ({7: 100, 42: 30, 9: 5}, (30, "nvml-own-process")),
        ({7: 100, 9000: 30}, (30, "nvml-new-process")),
        ({7: 0, 9000: 0}, (35, "nvml-device-difference")),
    ],
)
def test_vram_is_read_in_the_best_way_that_a_container_allows(processes, expected):
    gpu = ScriptedGpu()
    reader = VramReader(gpu)
    gpu.processes, gpu.used = processes, 135
    assert reader.read(own_pids={42}) == expected
