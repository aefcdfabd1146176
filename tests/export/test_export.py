"""The ONNX graph against torch, worked examples, and itself in other batches."""

import itertools
import json
from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from evalsvc.export.graph import NetworkWriter
from evalsvc.networks.q_network import QNetwork
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.session import open_session
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Activation, Head, Layer, Network, Observation, midpoints
from tests.support import random_checkpoint, random_weights, run_cli, small_network

HEADS = [
    Head(),
    Head(kind="categorical", support=(-2, -1, 0, 1, 5)),
    Head(kind="quantile", taus=midpoints(7)),
    Head(kind="implicit", taus=midpoints(5), cosines=6),
]


def onnx_outputs(weights, observations, noise=None):
    model = NetworkWriter(weights, noisy=noise is not None).write().serialize()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model, providers=[CPU_PROVIDER])
    feeds = {"observation": observations} | ({} if noise is None else {"noise": noise})
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def states(network, count=37):
    generator, spec = np.random.default_rng(1), network.observation
    if spec.dtype == "float32":
        return generator.standard_normal((count, *spec.shape), np.float32)
    return generator.integers(0, spec.one_hot or 256, (count, *spec.shape), spec.dtype)


def assert_exports_faithfully(network, noise=None):
    weights, observations = random_weights(network), states(network)
    outputs = onnx_outputs(weights, observations, noise)
    reference = QNetwork.from_weights(weights).double()(
        torch.tensor(observations), None if noise is None else torch.tensor(noise).double()
    )
    np.testing.assert_allclose(outputs["q"], reference.detach(), atol=1e-5)
    np.testing.assert_allclose(outputs["value"] + outputs["advantage"], outputs["q"], atol=1e-6)
    for rows in (slice(0, 1), slice(36, 37), slice(3, 8)):
        alone = onnx_outputs(weights, observations[rows], None if noise is None else noise[rows])
        assert all(np.array_equal(alone[name], outputs[name][rows]) for name in outputs)


@pytest.mark.parametrize(
    ("head", "dueling", "noisy"), list(itertools.product(HEADS, [False, True], [False, True]))
)
def test_every_head(head, dueling, noisy):
    network = small_network("Acrobot-v1", head=head, dueling=dueling, noisy=noisy)
    noise = np.random.default_rng(2).standard_normal((37, network.noise_size), np.float32)
    assert_exports_faithfully(network, noise if noisy else None)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_every_activation(activation):
    assert_exports_faithfully(small_network(activation=activation))


@pytest.mark.parametrize("centring", ["mean", "max", "none"])
@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_separate_convolutional_streams_with_norms(centring, norm):
    hidden = (
        Layer(units=5, kernel=(3, 3), stride=2, padding=1, norm=norm, activation="relu"),
        Layer(units=9, norm=norm, activation="relu"),
    )
    observation = Observation(shape=(9, 8, 3), dtype="uint8", channels_last=True, divisor=(255,))
    network = Network(
        observation=observation,
        actions=3,
        torso=(),
        q_stream=(*hidden, Layer(units=3, activation="none")),
        value_stream=(*hidden, Layer(units=1, activation="none")),
        centring=centring,
    )
    assert_exports_faithfully(network)


@pytest.mark.parametrize(
    "observation",
    [
        Observation(shape=(), dtype="int64", one_hot=4),
        Observation(shape=(2,), dtype="float32", offset=(1, -1), divisor=(2, 0.5), clip=1.5),
    ],
)
def test_input_scaling(observation):
    assert_exports_faithfully(small_network().model_copy(update={"observation": observation}))


@pytest.mark.parametrize(
    ("value", "advantage", "centring", "q"),
    [
        (5, (1, 3, 2), "mean", (4, 6, 5)),
        (5, (1, 3, 2), "max", (3, 5, 4)),
        (10, (0, 1, -1, 0), "none", (10, 11, 9, 10)),
        (100, (-90, -89, -91, -90), "none", (10, 11, 9, 10)),
    ],
)
def test_dueling_worked_examples(value, advantage, centring, q):
    network = Network(
        observation=Observation(shape=(1,), dtype="float32"),
        actions=len(q),
        torso=(),
        q_stream=(Layer(units=len(q), activation="none"),),
        value_stream=(Layer(units=1, activation="none"),),
        centring=centring,
    )
    arrays = {name: np.zeros(shape, np.float32) for name, shape in network.weight_shapes().items()}
    arrays["q_stream.0.bias"][:], arrays["value_stream.0.bias"][:] = advantage, value
    outputs = onnx_outputs(Weights(network, arrays), np.zeros((1, 1), np.float32))
    np.testing.assert_allclose(outputs["q"][0], q, atol=1e-6)
    np.testing.assert_array_equal(outputs["raw_advantage"][0], advantage)


@pytest.mark.parametrize("fixed_batch", [False, True])
def test_a_graph_that_mixes_its_batch_is_run_one_state_at_a_time(tmp_path, fixed_batch):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 20]>
        mixes (float[batch, 2] observation) => (float[batch, 2] q) {
            mean = ReduceMean(observation)
            q = Sub(observation, mean)
        }"""
    )
    onnx.save(model, tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx", CPU_PROVIDER, fixed_batch=fixed_batch)
    q = session.run({"observation": np.array([[1, 3], [10, 30]], np.float32)})["q"]
    assert q.tolist() == [[-1, 1], [-10, 10]]


def test_export_writes_a_stock_onnx_file_with_its_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_checkpoint(tmp_path / "agent.pt", dueling=True)
    assert run_cli("export", "agent.pt", "--epsilon", 0.05).exit_code == 0
    session = onnxruntime.InferenceSession("agent.onnx", providers=[CPU_PROVIDER])
    outputs = session.run(["q", "value", "advantage"], {"observation": np.ones((7, 4), "f")})
    assert [array.shape for array in outputs] == [(7, 2), (7, 1), (7, 2)]
    protocol = json.loads(session.get_modelmeta().custom_metadata_map["evalsvc.protocol"])
    assert (protocol["env_id"], protocol["epsilon"]) == ("CartPole-v1", 0.05)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["agent.onnx", "agent.pt"]
