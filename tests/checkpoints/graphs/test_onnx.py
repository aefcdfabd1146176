"""ONNX files from torch's exporter, from hand-built graphs and from `evalsvc export`."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import evalsvc
from evalsvc.api.export import export
from evalsvc.export.foreign import stored_precision
from evalsvc.spec.network import Head, midpoints
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_q,
    mlp,
    read,
    refusal,
    saved,
    small_convs,
    standard,
    write_spec,
)
from tests.support import random_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X, PIXELS = torch.tensor(STATES), torch.tensor(SCREENS) / 255


class Around(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda q: q):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


def exported(tmp_path, net, example, **how):
    torch.onnx.export(net, (example,), tmp_path / "net.onnx", dynamo=False, **how)
    return tmp_path / "net.onnx"


@pytest.mark.parametrize(
    ("example", "how"),
    [
        (X[:1], {"opset_version": 9, "keep_initializers_as_inputs": True}),
        (X[0], {"input_names": ["q"], "output_names": ["observation"]}),
        (X[:1].double(), {"input_names": ["s"], "dynamic_axes": {"s": {0: "n"}}}),
    ],
)
def test_vectors_need_only_the_env(tmp_path, example, how):
    net = mlp(4, 9, 2)
    path = exported(tmp_path, net.to(example.dtype), example, **how)
    assert_q(read(path, env=CARTPOLE), STATES, net.float()(X))
    assert "gives [6]" in refusal(read, path, env="Acrobot-v1")


@pytest.mark.parametrize(
    ("example", "before"),
    [
        (PIXELS[:1], lambda x: x / 255),
        (PIXELS[:1], lambda x: 2 * x / 15 / 34),
        (PIXELS[:1], lambda x: x.clamp(0, 255) / 255),
        (PIXELS[:1].byte(), lambda x: x.float() * (1 / 255)),
        (PIXELS[:1].permute(0, 2, 3, 1), lambda x: x.permute(0, 3, 1, 2) / 255),
    ],
)
def test_a_graph_that_scales_its_pixels_is_not_scaled_twice(tmp_path, example, before):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    path = exported(tmp_path, Around(net, before), example)
    assert_q(read(path, env=PONG), SCREENS, net(PIXELS))
    assert_q(standard(path, PONG), SCREENS, net(PIXELS))


def test_a_graph_that_does_not_must_be_told(tmp_path):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    path = exported(tmp_path, net, PIXELS[:1])
    assert "--assume standard" in refusal(read, path, env=PONG)
    assert_q(standard(path, PONG), SCREENS, net(PIXELS))
    assert_q(
        read(path, {"scaling": "none"}, env=PONG),
        SCREENS // 64,
        net(torch.tensor(SCREENS // 64.0).float()),
    )


@pytest.mark.parametrize("batch", [3, 4, 7])
def test_a_graph_that_needs_the_batch_it_was_traced_on(tmp_path, batch):
    net = mlp(4, 9, 2)
    path = exported(tmp_path, Around(net, lambda x: x.view(batch, -1)), X[:batch])
    assert_q(read(path, env=CARTPOLE), STATES, net(X))


def test_a_needed_batch_has_a_limit(tmp_path):
    net = Around(mlp(4, 9, 2), lambda x: x.view(2000, -1))
    assert "batch 1" in refusal(read, exported(tmp_path, net, torch.ones(2000, 4)), env=CARTPOLE)


def test_a_graph_exported_in_training_mode_is_refused(tmp_path):
    net = nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 2))
    how = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    assert "eval mode" in refusal(read, exported(tmp_path, net, X[:1], **how), env=CARTPOLE)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_batch_norm_exported_in_training_mode_is_refused(tmp_path, opset):
    net = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Linear(9, 2))
    how = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    path = exported(tmp_path, net, X, opset_version=opset, **how)
    assert "training mode" in refusal(read, path, env=CARTPOLE)


def test_a_window_of_one_observation(tmp_path):
    net = mlp(4, 9, 2)
    for module in (net, nn.Sequential(nn.Flatten(), net)):
        assert_q(read(exported(tmp_path, module, X[:1, None]), env=CARTPOLE), STATES, net(X))


def test_external_data_is_read_and_is_part_of_the_checkpoints_id(tmp_path):
    ids = set()
    for net in (mlp(4, 9, 2), mlp(4, 9, 2)):
        path = exported(tmp_path, net, X[:1])
        (tmp_path / "net.onnx.data").unlink(missing_ok=True)
        how = {"location": "net.onnx.data", "size_threshold": 0}
        onnx.save(onnx.load(path), path, save_as_external_data=True, **how)
        assert_q(agent := read(path, env=CARTPOLE), STATES, net(X))
        ids.add(agent.checkpoint.checkpoint_id)
    assert len(ids) == 2
    (tmp_path / "elsewhere").mkdir()
    moved = (tmp_path / "net.onnx.data").rename(tmp_path / "elsewhere" / "net.onnx.data")
    assert "Put that file beside it" in refusal(read, path, env=CARTPOLE)
    (tmp_path / "net.onnx.data").symlink_to(moved)
    assert "only a .data file beside it" in refusal(read, path, env=CARTPOLE)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_graph_shows_its_real_precision(tmp_path, db, precision):
    source = random_checkpoint(tmp_path / "net.pt")
    export(source, tmp_path / "net.onnx", db=db, precision=precision, workers=1)
    assert stored_precision((tmp_path / "net.onnx").read_bytes()) == precision


def test_choosing_the_output(tmp_path):
    net = mlp(4, 9, 2)
    many = Around(net, after=lambda q: (q - 1, q.argmax(1), q))
    path = exported(tmp_path, many, X[:1], output_names=["advantage", "action", "q_values"])
    assert_q(read(path, env=CARTPOLE), STATES, net(X))
    path = exported(tmp_path, many, X[:1], output_names=["x", "y", "z"])
    assert 'output = "NAME"' in refusal(read, path, env=CARTPOLE)
    assert_q(read(path, {"output": "z"}, env=CARTPOLE), STATES, net(X))
    path = exported(tmp_path, Around(net, after=lambda q: q.argmax(1)), X[:1])
    assert 'head = "scalar" for Q' in refusal(read, path, env=CARTPOLE)
    assert_q(read(path, {"head": "scalar"}, env=CARTPOLE), STATES, net(X))
    path = exported(tmp_path, Around(net, after=lambda q: q.repeat(1, 3)), X[:1])
    assert "one Q-value or probability" in refusal(read, path, env=CARTPOLE)


def test_the_evidence_names_onnxs_evaluator_and_play_equals_the_weights(tmp_path, db):
    net = mlp(4, 9, 2)
    options = {"env": CARTPOLE, "episodes": 4, "workers": 1, "db": db}
    fixed_batch = Around(net, lambda x: x.view(3, -1))
    run = evalsvc.evaluate(exported(tmp_path, fixed_batch, X[:3]), **options)
    same = evalsvc.evaluate(saved(tmp_path, net), assume="standard", **options)
    assert (run.parity.reference, run.checkpoint.parameters) == ("onnx-reference", 65)
    assert run.parity.max_abs_error < 1e-6
    assert run.episodes == same.episodes


@pytest.mark.parametrize(
    ("env", "network", "flags"),
    [
        (PONG, {"dueling": True}, {"protocol": "sticky", "max_steps": 30}),
        (
            CARTPOLE,
            {"noisy": True, "head": Head(kind="quantile", taus=midpoints(3))},
            {"noisy": True},
        ),
    ],
)
def test_our_export_evaluates_with_no_flag(tmp_path, db, env, network, flags):
    source = random_checkpoint(tmp_path / "net.pt", env, **network)
    export(source, tmp_path / "net.onnx", db=db, **flags)
    first = evalsvc.evaluate(source, episodes=2, workers=1, db=db, **flags)
    write_spec(tmp_path / "net.toml", activation="selu")  # as bare weights would have
    again = evalsvc.evaluate(tmp_path / "net.onnx", episodes=2, workers=1, db=db)
    for part in ("model", "protocol", "training", "episodes"):
        assert getattr(again, part) == getattr(first, part)


def graph_file(tmp_path, nodes, weights):
    ports = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, s]) for n, s in (("x", 4), ("y", 2))
    ]
    graph = helper.make_graph(nodes, "g", ports[:1], ports[1:], weights)
    (tmp_path / "net.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return tmp_path / "net.onnx"


def matrix(value=1.0):
    return numpy_helper.from_array(np.full((4, 2), value, np.float32), "w")


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_no_other_file_is_read_as_external_data(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    weight, product = matrix(), helper.make_node("MatMul", ["x", "w"], ["y"])
    (tmp_path / "other.bin").write_bytes(weight.raw_data)
    onnx.external_data_helper.set_external_data(weight, "other.bin")
    weight.ClearField("raw_data")
    branch = helper.make_graph([], "b", [], [], [weight])
    nodes = {
        "initializer": [],
        "constant": [helper.make_node("Constant", [], ["w"], value=weight)],
        "branch": [helper.make_node("If", ["x"], ["w"], then_branch=branch, else_branch=branch)],
    }[place]
    path = graph_file(tmp_path, [*nodes, product], [] if nodes else [weight])
    assert "another file" in refusal(read, path, env=CARTPOLE)


def test_graphs_that_cannot_be_trusted_to_give_one_answer_soon(tmp_path):
    def refused(first, weights):
        path = graph_file(
            tmp_path, [*first, helper.make_node("MatMul", ["x", "w"], ["y"])], weights
        )
        return refusal(read, path, env=CARTPOLE)

    assert "random" in refused([helper.make_node("RandomUniform", [], ["w"], shape=[4, 2])], [])
    assert "no loops" in refused([helper.make_node("Loop", [], ["w"])], [])
    assert "NaN" in refused([], [matrix(np.nan)])
    huge = numpy_helper.from_array(np.array([10**6, 10**6]), "huge")
    assert "entries" in refused(
        [helper.make_node("ConstantOfShape", ["huge"], ["z"])], [matrix(), huge]
    )


def test_an_int8_file_is_stored_as_int8_and_not_lowered_again(tmp_path, db):
    file, options = tmp_path / "net.onnx", {"db": db, "workers": 1}
    export(random_checkpoint(tmp_path / "net.pt"), file, precision="int8", **options)
    run = evalsvc.evaluate(file, episodes=2, **options)
    assert run.model.precision == "int8"
    assert "already in int8" in refusal(evalsvc.evaluate, file, precision="fp16", **options)
