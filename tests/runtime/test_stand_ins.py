"""ONNX Runtime's real CUDA provider on stand-in libraries, whose kernels compute nothing.

They show placement, binding, capture and the handling of errors. They show no result of a GPU.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from evalsvc.runtime.gpu import first_gpu
from evalsvc.spec.agent import Weights
from tests.export.test_refusal import ShapeArithmetic
from tests.runtime import cudnn_stand_in
from tests.support import (
    ROOT,
    SHARED,
    random_checkpoint,
    random_weights,
    save_checkpoint,
    small_network,
)

TOOL = SHARED / "tools" / "cuda-stand-ins"
SITE = Path(find_spec("onnxruntime").origin).parents[1]
CUDNN = SITE / "nvidia/cudnn/lib" / cudnn_stand_in.LIBRARY


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    if not TOOL.exists() or not shutil.which("gcc") or first_gpu():
        pytest.skip("needs gcc, the stand-ins from ../shared, and no real GPU")
    folder = tmp_path_factory.mktemp("stand-ins")
    subprocess.run([sys.executable, TOOL, folder], check=True, capture_output=True)
    if CUDNN.exists():
        cudnn_stand_in.build(CUDNN, folder)
    # ONNX Runtime loads the real libraries if they lie beside it.
    (folder / "onnxruntime").mkdir()
    for entry in (SITE / "onnxruntime").iterdir():
        (folder / "onnxruntime" / entry.name).symlink_to(entry)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])

    def run(checkpoint, db, *flags, **settings):
        words = ["evaluate", checkpoint, "--db", db, "--device", "cuda", "--workers", 2, "--json"]
        command = [sys.executable, "-m", "evalsvc", *map(str, [*words, *flags])]
        env = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path, **settings}
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.fixture
def all_zero(tmp_path):
    """Its last layer is zero, so kernels that do nothing give its true outputs."""
    weights = random_weights(network := small_network(dueling=True))
    arrays = {name: one * name.startswith("torso") for name, one in weights.arrays.items()}
    return save_checkpoint(tmp_path / "zero.pt", Weights(network, arrays))


def test_one_process_has_the_context_and_replays_a_captured_graph(evaluate, all_zero, db):
    log = all_zero.with_name("calls")
    done = evaluate(all_zero, db, "--precision", "fp16", MOCK_LOG=str(log))
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert (run["engine"]["device"], run["engine"]["tf32"]) == ("cuda", True)
    processes, calls = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert len(set(processes)) == 1
    assert {"mallocHost", "graphLaunch"} <= set(calls)
    assert "CAP:malloc" not in calls  # a real GPU refuses that during a capture
    assert "Warning" not in done.stderr


@pytest.mark.skipif(not CUDNN.exists(), reason="needs cuDNN's wheel, for its list of functions")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_the_breakout_agent_plays_and_is_then_refused_for_its_zeros(evaluate, db, precision):
    size = ("--episodes", 2, "--max-steps", 20)
    done = evaluate(ROOT / "evidence/breakout.pt", db, "--precision", precision, *size)
    assert done.returncode == 4 and "CUDA's outputs differ from the CPU's" in done.stderr
    assert len(list(db.parent.rglob("[01].shard"))) == 2


def test_shape_arithmetic_opens(evaluate, tmp_path, db):
    state = {name: one * 0 for name, one in ShapeArithmetic().state_dict().items()}
    torch.save(state, tmp_path / "zero.pt")
    model = ("--model", "tests.export.test_refusal:ShapeArithmetic", "--env", "CartPole-v1")
    done = evaluate(tmp_path / "zero.pt", db, *model)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "CUDA's outputs differ from the CPU's"),
        ({"MOCK_FAIL_AFTER": "20"}, "CUDA failure 700"),
        ({"MOCK_ERR": "35"}, "the NVIDIA driver is 570.86"),
    ],
)
def test_a_fault_of_the_gpu_is_named_and_stores_nothing(evaluate, tmp_path, db, settings, cause):
    done = evaluate(random_checkpoint(tmp_path / "agent.pt"), db, **settings)
    assert done.returncode == 4
    assert cause in done.stderr and "pip install" not in done.stderr
    assert not db.exists()
