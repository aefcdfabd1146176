"""Lower precisions are real, repeatable, and report what the provider computed in."""

import platform

import numpy as np
import onnx
import onnxruntime
import pytest

from evalsvc import evaluate, verify
from evalsvc.evaluation.reading import protocol_and_env, read_agent
from evalsvc.export.model import export_model
from evalsvc.export.precision import compute_type, lower_precision
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.session import optimised_graph
from evalsvc.spec.network import Head, midpoints
from evalsvc.spec.options import EvaluateOptions
from tests.gating.agents import GOOD
from tests.support import random_checkpoint

AGENTS = {
    "plain": {},
    "dueling selu": {"dueling": True, "activation": "selu"},
    "c51": {"dueling": True, "head": Head(kind="categorical", support=(-1.0, 0.0, 2.0))},
    "iqn": {"head": Head(kind="implicit", taus=midpoints(4))},
    "noisy": {"noisy": True},
    "atari": {"env": "ALE/Pong-v5", "dueling": True},
    "discrete": {"env": "FrozenLake-v1"},
}
STORED_AS = {"fp16": onnx.TensorProto.FLOAT16, "int8": onnx.TensorProto.INT8}


def exported(path, noisy=False):
    options = EvaluateOptions(noisy=noisy)
    agent = read_agent(path, options)
    model = export_model(agent, protocol_and_env(agent, options)[0])
    rng, seen = np.random.default_rng(0), agent.observation
    if seen.dtype == "float32":
        states = rng.normal(0, 0.1, (40, *seen.shape)).astype(np.float32)
    else:
        states = rng.integers(seen.one_hot or 256, size=(40, *seen.shape)).astype(seen.dtype)
    noise = {"noise": model.signature.inputs["noise"].zeros(40)} if noisy else {}
    return model.serialized, {"observation": states, **noise}


def on_cpu(precision, model, folder):
    (folder / "model.onnx").write_bytes(model)
    return compute_type(
        precision, model, lambda: optimised_graph(folder / "model.onnx", CPU_PROVIDER, False)
    )


def outputs(model, feed):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return dict(zip([o.name for o in session.get_outputs()], session.run(None, feed), strict=True))


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("int8", 0.1)])
def test_a_converted_model_is_close_to_the_original(kind, precision, tolerance, tmp_path):
    model, feed = exported(random_checkpoint(tmp_path / "a.pt", **AGENTS[kind]), kind == "noisy")
    lowered = lower_precision(model, precision, lambda: feed)
    assert lowered == lower_precision(model, precision, lambda: feed)
    onnx.checker.check_model(lowered, full_check=True)
    weights = [one for one in onnx.load_from_string(lowered).graph.initializer if len(one.dims) > 1]
    assert STORED_AS[precision] in {weight.data_type for weight in weights}
    before, after = outputs(model, feed), outputs(lowered, feed)
    assert {name: (a.shape, a.dtype) for name, a in after.items()} == {
        name: (a.shape, a.dtype) for name, a in before.items()
    }
    assert 0 < np.abs(after["q"] - before["q"]).max() < tolerance
    assert precision == "fp16" or "int8" in on_cpu(precision, lowered, tmp_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have fp16 kernels")
def test_a_cpu_never_passes_for_a_gpu(tmp_path):
    model, feed = exported(GOOD)
    assert on_cpu("fp16", lower_precision(model, "fp16", lambda: feed), tmp_path) == "float32"


def test_a_file_that_was_quantised_already_is_not_called_float(tmp_path, db):
    model, feed = exported(GOOD)
    theirs = lower_precision(model, "int8", lambda: feed)
    (tmp_path / "theirs.onnx").write_bytes(theirs)
    run = evaluate(tmp_path / "theirs.onnx", env="CartPole-v1", episodes=2, db=db, device="cpu")
    assert run.model.precision == "int8" and "int8" in run.parity.compute_type
    assert {check.status for check in verify(run.run_id, db=db).checks} == {"ok"}


def test_calibration_owes_nothing_to_the_evaluated_seeds(db):
    settings = {"precision": "int8", "episodes": 1, "workers": 1, "db": db}
    assert len({evaluate(GOOD, seed=seed, **settings).model.sha256 for seed in (0, 7)}) == 1
