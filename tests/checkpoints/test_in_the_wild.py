"""Files laid out as well-known code saves them. Each oracle is that code's forward pass."""

import collections
import types

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from evalsvc.checkpoints.find import find_checkpoints
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_q,
    dueling,
    mlp,
    refusal,
    saved,
    small_convs,
    standard,
)

X, PIXELS = torch.tensor(STATES), torch.tensor(SCREENS) / 255


def memory():
    return collections.deque([(X[:1], 1, None, 1.0)] * 9, maxlen=99)


LAYOUTS = {
    "PyTorch tutorial": lambda q, t: {
        "policy_net_state_dict": q.state_dict(),
        "target_net_state_dict": t.state_dict(),
        "memory": memory(),
    },
    "Mario tutorial": lambda q, t: {
        "model": nn.ModuleDict({"online": q, "target": t}).state_dict(),
        "exploration_rate": 1.0,
    },
    "Udacity, the whole agent": lambda q, t: types.SimpleNamespace(
        qnetwork_local=q, qnetwork_target=t, memory=memory(), env=gym.make(CARTPOLE)
    ),
    "Lightning": lambda q, t: {
        "state_dict": q.state_dict(prefix="net.net.") | t.state_dict(prefix="target_net.net."),
        "callbacks": {"ModelCheckpoint{'mode': 'max'}": {"best_model_score": torch.tensor(9.0)}},
        "hyper_parameters": {"eps_start": 1.0},
    },
    "TorchRL": lambda q, t: q.state_dict(prefix="module.0.module.") | {"__device": None},
    "the paper's names": lambda q, t: {"Q_hat": t.state_dict(), "Q": q.state_dict()},
    "names run together": lambda q, t: {"targetnet": t.state_dict(), "qnet": q.state_dict()},
    "torch.compile, whole": lambda q, t: torch.compile(q, backend="eager"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_scripts(tmp_path, layout):
    online, target = mlp(4, 8, 8, 2), mlp(4, 8, 8, 2)
    agent = standard(saved(tmp_path, LAYOUTS[layout](online, target)))
    assert_q(agent, STATES, online(X))
    assert agent.play.epsilon is None  # stored exploration changes nothing


def test_the_suggested_copy_is_the_plainest_named(tmp_path):
    copies = {name: mlp(4, 8, 2).state_dict() for name in ("best_model", "model")}
    assert 'network = "model"' in refusal(standard, saved(tmp_path, copies))


class Noisy(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
            for part in ("mu", "sigma"):
                setattr(self, f"{name}_{part}", nn.Parameter(torch.randn(shape) / 4))
            self.register_buffer(f"{name}_epsilon", torch.randn(shape))

    def forward(self, x):
        return linear(x, self.weight_mu, self.bias_mu)


@pytest.mark.parametrize("data_efficient", [False, True])
def test_kaixhins_rainbow(tmp_path, data_efficient):
    small = nn.Sequential(nn.Conv2d(4, 8, 5, 5), nn.ReLU(), nn.Conv2d(8, 8, 5, 5), nn.ReLU())
    convs = small if data_efficient else small_convs()
    x = convs(PIXELS).flatten(1)
    sizes = {"h_v": (x.shape[1], 9), "h_a": (x.shape[1], 9), "z_v": (9, 51), "z_a": (9, 306)}
    net = nn.ModuleDict({"convs": convs} | {f"fc_{k}": Noisy(*size) for k, size in sizes.items()})
    value, advantage = net.fc_z_v(net.fc_h_v(x).relu()), net.fc_z_a(net.fc_h_a(x).relu())
    q = dueling(value[:, None], advantage.view(-1, 6, 51)).softmax(2) @ torch.linspace(-10, 10, 51)
    path = saved(tmp_path, net.state_dict())
    assert ("strides = 5" if data_efficient else "v_min") in refusal(standard, path, PONG)
    strides = {"strides": 5} if data_efficient else {}
    assert_q(standard(path, PONG, v_min=-10, v_max=10, **strides), SCREENS, q)


def test_pfrls_noisy_layer_is_not_two_layers(tmp_path):
    pair = nn.ModuleDict({"mu": nn.Linear(8, 8), "sigma": nn.Linear(8, 8)})
    net = nn.ModuleDict({"l1": nn.Linear(4, 8), "l2": pair, "l3": nn.Linear(8, 2)})
    q = net.l3(pair.mu(net.l1(X).relu()).relu())
    assert_q(standard(saved(tmp_path, net.state_dict())), STATES, q)


def test_pickled_sequentials_with_names_or_nested(tmp_path):
    parts = [nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 2), nn.Tanh()]
    named = nn.Sequential(collections.OrderedDict(zip("uvwxyz", parts, strict=True)))
    nested = nn.Sequential(*(nn.Sequential(*parts[a:b]) for a, b in ((0, 1), (1, 3), (3, 6))))
    for net in (named, nested):
        assert_q(standard(saved(tmp_path, net)), STATES, net(X))


@pytest.mark.parametrize("names", [("0", "1", "3"), ("bn0", "fc1", "fc2")])
def test_a_norm_of_the_observation_is_not_given_to_the_first_layer(tmp_path, names):
    parts = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)
    path = saved(tmp_path, nn.ModuleDict(dict(zip(names, parts, strict=True))).state_dict())
    assert "--model" in refusal(standard, path)


@pytest.mark.parametrize("whole", [False, True])
def test_features_that_end_in_a_bare_layer_need_a_spec(tmp_path, whole):
    def save(features):
        net = nn.ModuleDict({"f": features, "v": mlp(8, 8, 8, 1), "a": mlp(8, 8, 8, 2)})
        q = dueling(net.v(features(X)), net.a(features(X)))
        return saved(tmp_path, net if whole else net.state_dict()), q

    path, q = save(mlp(4, 8, 8).append(nn.ReLU()))
    assert_q(standard(path), STATES, q)
    path, q = save(mlp(4, 8, 8))
    assert_q(standard(path, feature_activation="none"), STATES, q)
    assert "which activation follows f.2" in refusal(standard, path)


def test_a_policy_head_beside_a_value_head_is_no_dueling_network(tmp_path):
    heads = {"policy_head": nn.Linear(8, 2), "value_head": nn.Linear(8, 1)}
    net = nn.ModuleDict({"fc": nn.Linear(4, 8), **heads})
    assert "actor-critic" in refusal(standard, saved(tmp_path, net.state_dict()))


def test_eighteen_actions_suggest_the_full_action_space(tmp_path):
    net = nn.Sequential(small_convs(), nn.Linear(294, 18))
    path = saved(tmp_path, net.state_dict())
    assert "full_action_space = true" in refusal(standard, path, PONG)
    assert_q(standard(path, PONG, full_action_space=True), SCREENS, net(PIXELS))


def test_a_folder_gives_torch_files_of_any_extension(tmp_path):
    state = mlp(4, 5, 2).state_dict()
    wanted = [
        saved(tmp_path, state, "mario_net_1.chkpt"),
        saved(tmp_path, state, "net_2.weights", _use_new_zipfile_serialization=False),
    ]
    saved(tmp_path, state, "net_3.pt.tmp")
    (tmp_path / "scores.xlsx").write_bytes(b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml")
    assert find_checkpoints([tmp_path]) == wanted
