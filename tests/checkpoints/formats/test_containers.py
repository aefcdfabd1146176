"""The torch-free reader against torch.load, and the ways people nest and wrap their weights."""

import argparse
import collections
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import DQN
from torch import nn

from evalsvc.checkpoints.formats.containers import read_pickle, read_torch
from tests.checkpoints.kit import STATES, assert_q, mlp, refusal, saved, standard

X = torch.tensor(STATES)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_equal_those_of_torch_load(tmp_path, zipped, protocol):
    base = torch.randn(6, 8)
    tensors = {
        "transposed": base.T,
        "slice": base[1:5:2, 3:],
        "expanded": base[0].expand(3, 8),
        "scalar": base[2, 2],
        "parameter": nn.Parameter(base * 2),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        **{
            str(t): (base * 9).to(t) for t in (torch.half, torch.bfloat16, torch.double, torch.int8)
        },
    }
    path = saved(tmp_path, tensors, _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    ours, theirs = read_torch(path.read_bytes()), torch.load(path, weights_only=False)
    assert list(ours) == list(theirs)
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name].astype(float), tensor.detach().double().numpy())


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_values_come_back_as_pickled(value, protocol):
    assert read_pickle(pickle.dumps(value, protocol)) == value


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_values_come_back_as_pickled(protocol):
    array = np.asfortranarray(np.arange(200.0, 206).reshape(2, 3))
    back = read_pickle(pickle.dumps([array, np.float32(1.5), np.int64(-7)], protocol))
    np.testing.assert_array_equal(back[0], array)
    assert back[1:] == [1.5, -7]


def trained():
    online, target = mlp(4, 9, 9, 2), mlp(4, 9, 9, 2)
    optimizer = torch.optim.Adam(online.parameters())
    online(X).sum().backward()
    optimizer.step()
    return online, target, optimizer


def prefixed(prefix, net):
    return {prefix + name: tensor for name, tensor in net.state_dict().items()}


CLUTTER = {
    "args": argparse.Namespace(lr=0.1, out=Path("runs")),
    "scores": collections.deque([1.0, 2.0], maxlen=5),
    "counts": collections.defaultdict(list, a=[1]),
    "best": np.float64(3),
    "history": np.arange(30.0),
    "rng": (np.random.get_state(), torch.get_rng_state(), np.random.default_rng(0)),
    "seen": {frozenset({1}), (2, 3)},
    "epsilon": 0.9,
    "global_step": np.int64(1234),
}
NESTINGS = {
    "target first": lambda q, t, o: {"target_net": t.state_dict(), "net": q.state_dict()},
    "deep": lambda q, t, o: {
        "agent": {"optimizer": o.state_dict(), "q": q.state_dict(), "q_targ": t.state_dict()},
        **CLUTTER,
    },
    "one flat dict": lambda q, t, o: prefixed("model_old.", t) | prefixed("model.", q),
    "online and other": lambda q, t, o: {"frozen": t.state_dict(), "policy_net": q.state_dict()},
    "eval and next": lambda q, t, o: {"q_next": t.state_dict(), "q_eval": q.state_dict()},
    "wrapped": lambda q, t, o: prefixed("module._orig_mod.", q),
    "a tuple": lambda q, t, o: (q.state_dict(), o.state_dict(), 7),
    "only a target": lambda q, t, o: {"target": q.state_dict()},
    "whole module": lambda q, t, o: q,
    "whole everything": lambda q, t, o: {"model": nn.DataParallel(q), "target": t, "optim": o},
    "parameters": lambda q, t, o: dict(q.named_parameters()),
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_the_online_network_is_found(tmp_path, nesting, zipped):
    online, *others = trained()
    tree = NESTINGS[nesting](online, *others)
    agent = standard(saved(tmp_path, tree, "no_extension", _use_new_zipfile_serialization=zipped))
    assert_q(agent, STATES, online(X))
    assert agent.checkpoint.train_steps == (1234 if nesting == "deep" else None)


def test_two_unnamed_copies_need_the_network_setting(tmp_path):
    first, second, _ = trained()
    path = saved(tmp_path, {"q1": first.state_dict(), "q2": second.state_dict()})
    assert 'network = "q1"' in refusal(standard, path)
    assert_q(standard(path, network="q2"), STATES, second(X))
    assert "no weights under 'q3'" in refusal(standard, path, network="q3")


def test_a_file_saved_from_cuda(tmp_path):
    net = mlp(4, 9, 2)
    with (
        zipfile.ZipFile(saved(tmp_path, net.state_dict())) as source,
        zipfile.ZipFile(tmp_path / "cuda.pt", "w") as copy,
    ):
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0"))
    assert b"cuda:0" in (tmp_path / "cuda.pt").read_bytes()
    assert_q(standard(tmp_path / "cuda.pt"), STATES, net(X))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_safetensors_sorts_layer_10_before_layer_2(tmp_path, dtype):
    net = mlp(4, *[9] * 7, 2).to(dtype)
    safetensors.torch.save_file(net.state_dict(), tmp_path / "net.safetensors")
    assert_q(standard(tmp_path / "net.safetensors"), STATES, net.float()(X))


def test_reading_needs_neither_torch_nor_any_trainer(tmp_path):
    code = (
        "import sys; sys.modules.update(torch=None, evalsvc_trainer=None, stable_baselines3=None); "
        "from evalsvc.api.inspect import inspect; "
        "print(*(inspect(path).parameters for path in sys.argv[1:]))"
    )
    DQN("MlpPolicy", "CartPole-v1", buffer_size=8).save(tmp_path / "sb3.zip")
    paths = (
        saved(tmp_path, mlp(4, 9, 2)),
        Path(__file__).parents[1] / "version-1.pt",
        tmp_path / "sb3.zip",
    )
    assert subprocess.check_output([sys.executable, "-c", code, *paths]) == b"65 95 4610\n"
