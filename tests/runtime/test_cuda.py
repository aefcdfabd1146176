"""The CUDA path. `make gpu-check` runs these where there is a GPU."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from torch import nn

import evalsvc
from evalsvc.runtime import engine
from evalsvc.runtime.engine import CUDA_PROVIDER, choose_engine
from evalsvc.runtime.gpu import Gpu, VramReader
from evalsvc.runtime.session import open_session
from evalsvc.system.errors import MachineError
from tests.agents.test_recurrent import recurrent_checkpoint
from tests.export.test_export import HEADS
from tests.export.test_refusal import ShapeArithmetic
from tests.rollout.test_rollout import assert_identical, play
from tests.support import ROOT, random_checkpoint, run_cli


@pytest.mark.cuda
@pytest.mark.parametrize(("head", "dueling"), list(itertools.product(HEADS, [False, True])))
def test_every_head_runs_wholly_on_cuda_at_fp32_accuracy(tmp_path, db, head, dueling):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5", head=head, dueling=dueling)
    run = evalsvc.evaluate(path, device="cuda", episodes=4, max_steps=200, db=db)
    assert run.engine.provider == CUDA_PROVIDER
    assert run.parity.max_abs_error < 1e-5  # TF32 gives about 1e-3
    assert 0 < run.runtime.vram_model_bytes < run.runtime.vram_context_bytes


@pytest.mark.cuda
@pytest.mark.parametrize("epsilon", [0, 0.05])
def test_worker_count_changes_no_bit_on_cuda(tmp_path, db, epsilon):
    path = random_checkpoint(tmp_path / "agent.pt", "ALE/Pong-v5", dueling=True)
    options = {"device": "cuda", "episodes": 20, "max_steps": 200, "epsilon": epsilon}
    one = play(path, db, workers=1, **options)
    for workers in (2, 5):
        assert_identical(one, play(path, db, workers=workers, **options))


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "computed_in"), [("fp16", "float16"), ("int8", "float32")])
def test_lower_precisions_run_on_cuda_and_verify_picks_the_device(db, precision, computed_in):
    options = {"device": "cuda", "precision": precision, "episodes": 2, "max_steps": 200}
    run = evalsvc.evaluate(ROOT / "evidence/breakout.pt", db=db, epsilon=0.01, **options)
    assert (run.engine.device, run.parity.compute_type) == ("cuda", computed_in)
    assert run.parity.action_agreement > 0.7
    assert {check.status for check in evalsvc.verify(run.run_id, db=db).checks} == {"ok"}


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_cuda_plays_whole_batches(tmp_path, precision):
    """Where a row's bits depended on its place, it would fall back to one state at a time."""
    model = tmp_path / "model.onnx"
    run_cli(
        "export",
        ROOT / "evidence/breakout.pt",
        "--precision",
        precision,
        "--max-steps",
        50,
        "-o",
        model,
    )
    assert open_session(model, CUDA_PROVIDER, fixed_batch=True, tf32=precision == "fp16").rows == 64


@pytest.mark.cuda
def test_shape_arithmetic_runs_on_cuda(db):
    run = evalsvc.evaluate(ShapeArithmetic(), env="CartPole-v1", device="cuda", episodes=3, db=db)
    assert (run.engine.device, run.parity.action_agreement) == ("cuda", 1)


@pytest.mark.cuda
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_memory_stays_with_its_episode_on_cuda(tmp_path, db, cell):
    path, options = recurrent_checkpoint(tmp_path, cell)[0], {"device": "cuda", "episodes": 40}
    assert_identical(play(path, db, workers=1, **options), play(path, db, workers=3, **options))
    assert evalsvc.evaluate(path, db=db, **options).parity.max_abs_error < 1e-5


@pytest.mark.cuda
def test_the_models_share_of_vram_grows_with_its_weights(tmp_path, db):
    shares = []
    for width in (16, 4096):
        layers = [nn.Linear(4, width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2)]
        options = {"env": "CartPole-v1", "device": "cuda", "episodes": 1, "db": db}
        shares.append(evalsvc.evaluate(nn.Sequential(*layers), **options).runtime.vram_model_bytes)
    assert shares[1] - shares[0] == pytest.approx(4 * 4096**2, rel=0.5)


def test_a_provider_that_does_not_load_is_an_error_and_no_fallback(tmp_path):
    run_cli("export", random_checkpoint(tmp_path / "agent.pt"))
    code = (
        "import pathlib, evalsvc.runtime.session as s\n"
        f"s.open_session(pathlib.Path('agent.onnx'), {CUDA_PROVIDER!r}, fixed_batch=True)"
    )
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True)
    assert b"MachineError" in done.stderr and b"--device cpu" in done.stderr


def gpu_of(driver="580.1", capability=(9, 0)):
    nvml = SimpleNamespace(
        nvmlDeviceGetName=lambda _: "Card",
        nvmlSystemGetDriverVersion=lambda: driver,
        nvmlDeviceGetCudaComputeCapability=lambda _: capability,
    )
    return Gpu(nvml, None)


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (None, "GPU is visible"),
        (gpu_of(driver="570.86"), "driver is 570.86; upgrade it to 580"),
        (gpu_of(capability=(7, 0)), "no kernels for the Card"),
        (gpu_of(capability=(10, 0)), "no kernels for the Card"),
    ],
)
def test_an_unusable_gpu_is_named_and_auto_takes_the_cpu(monkeypatch, gpu, cause):
    monkeypatch.setattr(engine, "first_gpu", lambda: gpu)
    with pytest.raises(MachineError, match=cause):
        choose_engine("cuda", 10**9, "fp32")
    chosen, reason = choose_engine("auto", 10**9, "fp32")
    assert chosen.device == "cpu" and cause in reason


@pytest.mark.parametrize(
    ("multiply_adds", "cores", "device"),
    [(20_000, 2, "cpu"), (9_000_000, 4, "cuda"), (9_000_000, 64, "cpu"), (10**9, 64, "cuda")],
)
def test_auto_follows_the_model_and_the_machine(monkeypatch, multiply_adds, cores, device):
    monkeypatch.setattr(engine, "first_gpu", lambda: gpu_of(capability=(8, 6)))
    monkeypatch.setattr(engine, "usable_cores", lambda: cores)
    chosen, reason = choose_engine("auto", multiply_adds, "fp32")
    assert chosen.device == device and f"{cores} cores" in reason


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
        ({7: 100, os.getpid(): 30, 9: 5}, (30, "nvml-own-process")),
        ({7: 100, 9000: 30}, (30, "nvml-new-process")),
        ({7: 0, 9000: 0}, (35, "nvml-device-difference")),
    ],
)
def test_vram_is_read_in_the_best_way_that_a_container_allows(processes, expected):
    gpu = ScriptedGpu()
    reader = VramReader(gpu)
    gpu.processes, gpu.used = processes, 135
    assert reader.read() == expected
