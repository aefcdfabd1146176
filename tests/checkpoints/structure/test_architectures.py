"""Bare actor-critics, recurrent and residual networks, against the modules that were saved."""

import subprocess

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from evalsvc.export.parity import reference_outputs
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_outputs,
    assert_q,
    dueling,
    mlp,
    outputs_along,
    read,
    refusal,
    saved,
    small_convs,
    standard,
)

X, PIXELS = torch.tensor(STATES), torch.tensor(SCREENS) / 255


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module(**parts):
    return nn.ModuleDict(parts)


def test_cleanrls_ppo_uses_tanh_and_a_refusal_prints_a_command_that_settles_it(tmp_path):
    net = module(
        critic=mlp(4, 6, 6, 1, activation=nn.Tanh), actor=mlp(4, 6, 6, 2, activation=nn.Tanh)
    )
    path, expected = saved(tmp_path, net.state_dict()), {"policy": net.actor(X).softmax(1)}
    agent = read(path, env=CARTPOLE, assume="cleanrl")
    assert_outputs(outputs_along(agent, STATES), value=net.critic(X), **expected)
    message = refusal(standard, path)
    assert f"evalsvc inspect {path} --env {CARTPOLE} --assume standard --probe" in message
    subprocess.run(message.splitlines()[-1], shell=True, check=True)
    assert_outputs(outputs_along(standard(path), STATES), **expected)


def test_cleanrls_ppo_with_an_lstm_on_atari(tmp_path):
    network = nn.Sequential(*small_convs(), nn.Linear(294, 9), nn.ReLU())
    net = module(network=network, lstm=nn.LSTM(9, 5), actor=nn.Linear(5, 6), critic=nn.Linear(5, 1))
    agent = read(saved(tmp_path, net.state_dict()), env=PONG, assume="cleanrl")
    hidden = net.lstm(network(PIXELS))[0]
    assert_outputs(
        outputs_along(agent, SCREENS), logits=net.actor(hidden), value=net.critic(hidden)
    )


def test_an_actor_alone_must_be_stated_and_a_gaussian_one_is_refused(tmp_path):
    net = module(actor=mlp(4, 6, 2))
    path = saved(tmp_path, net.state_dict())
    assert 'head = "policy"' in refusal(standard, path)
    agent = standard(path, head="policy", activation="relu")
    assert_outputs(outputs_along(agent, STATES), logits=net.actor(X))
    path = saved(tmp_path, net.state_dict() | {"actor_logstd": torch.zeros(1, 2)})
    assert "actions are continuous" in refusal(standard, path)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("cell", "layers"), [(nn.LSTM, 1), (nn.GRU, 3), (nn.LSTM, 2)])
def test_drqn(tmp_path, cell, layers, whole):
    net = module(fc1=nn.Linear(4, 6), rnn=cell(6, 6, layers), fc2=nn.Linear(6, 2))
    path = saved(tmp_path, net if whole else net.state_dict())
    hidden = net.rnn(net.fc1(X).relu())[0]
    assert_outputs(outputs_along(standard(path), STATES), q=net.fc2(hidden))
    agent = standard(path, cell_activation="relu")
    assert_outputs(outputs_along(agent, STATES), q=net.fc2(hidden.relu()))


def test_a_gru_cell_is_read_and_a_bidirectional_layer_is_not(tmp_path):
    net, hidden = module(rnn=nn.GRUCell(4, 5), out=nn.Linear(5, 2)), torch.zeros(5)
    q = torch.stack([net.out(hidden := net.rnn(x, hidden)) for x in X])
    assert_outputs(outputs_along(standard(saved(tmp_path, net.state_dict())), STATES), q=q)
    net.rnn = nn.GRU(4, 5, bidirectional=True)
    assert "bidirectional" in refusal(standard, saved(tmp_path, net.state_dict()))


@pytest.mark.parametrize("previous", [["action", "reward"], ["reward", "action"], ["action"]])
def test_r2d2_takes_the_previous_step_and_gives_q_in_reward_units(tmp_path, previous):
    actions, rewards = torch.tensor([0, 1, 1, 0, 1, 0, 0]), 3 * torch.randn(7, 1)
    parts = {"action": F.one_hot(actions), "reward": rewards.tanh()}
    extra = torch.cat([parts[name] for name in previous], 1)
    net = module(
        encoder=nn.Linear(4, 6),
        lstm=nn.LSTM(6 + extra.shape[1], 5),
        v=nn.Linear(5, 1),
        adv=nn.Linear(5, 2),
    )
    net.v.weight.data *= 100
    path = saved(tmp_path, net.state_dict())
    assert "value_rescaling = 0.001" in refusal(standard, path)
    agent = standard(path, previous=previous, previous_reward="tanh", value_rescaling=0.001)
    inputs = {"previous_action": actions.numpy(), "previous_reward": rewards.numpy()}
    q = outputs_along(agent, STATES, **inputs)["q"]
    hidden = net.lstm(torch.cat([net.encoder(X).relu(), extra], 1))[0]
    rescaled = np.sign(q) * (np.sqrt(np.abs(q) + 1) - 1) + 0.001 * q
    assert_outputs({"q": rescaled}, q=dueling(net.v(hidden), net.adv(hidden)))
    first = {name: one[:1] for name, one in (inputs | {"observation": STATES}).items()}
    reference = reference_outputs(agent, first | {"memory": np.zeros((1, 10))})
    np.testing.assert_allclose(reference["q"], q[:1], rtol=1e-4)


def test_prelu_and_layer_norm(tmp_path):
    net = nn.Sequential(
        *(nn.Linear(4, 6), nn.LayerNorm(6), nn.PReLU(init=-0.3)),
        *(nn.Linear(6, 5), nn.PReLU(5), nn.Linear(5, 2)),
    )
    nn.init.normal_(net[4].weight)
    path = saved(tmp_path, net.state_dict())
    assert 'activation = "prelu"' in refusal(standard, path)
    assert_q(standard(path, activation="prelu"), STATES, net(X))
    assert_q(standard(saved(tmp_path, net)), STATES, net(X))
    net = module(fc1=nn.Linear(4, 6), fc2=nn.Linear(6, 5), out=nn.Linear(5, 2), prelu=nn.PReLU())
    q = net.out(net.prelu(net.fc2(net.prelu(net.fc1(X)))))
    assert_q(standard(saved(tmp_path, net.state_dict())), STATES, q)


@pytest.mark.parametrize("by_stage", [True, False])
def test_the_impala_network(tmp_path, by_stage):
    def block(size):
        return module(conv0=nn.Conv2d(size, size, 3, 1, 1), conv1=nn.Conv2d(size, size, 3, 1, 1))

    stages = [
        module(conv=nn.Conv2d(size, 3, 3, 1, 1), res0=block(3), res1=block(3)) for size in (4, 3, 3)
    ]
    lists = {name: nn.ModuleList(stage[name] for stage in stages) for name in stages[0]}
    body = {"network": nn.ModuleList(stages)} if by_stage else lists
    net, x = module(**body, fc=nn.Linear(363, 7), out=nn.Linear(7, 6)), PIXELS
    for stage in stages:
        x = F.max_pool2d(stage.conv(x), 3, 2, 1)
        for res in (stage.res0, stage.res1):
            x = x + res.conv1(res.conv0(x.relu()).relu())
    q = net.out(net.fc(x.flatten(1).relu()).relu())
    agent = standard(saved(tmp_path, net.state_dict()), PONG)
    assert_q(agent, SCREENS, q)
    assert_outputs(reference_outputs(agent, {"observation": SCREENS}), q=q)


def test_max_pools_must_be_stated(tmp_path):
    net = nn.Sequential(
        *(nn.Conv2d(4, 3, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(3, 2, 5), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(648, 6)),
    )
    path = saved(tmp_path, net.state_dict())
    assert "pool = 2" in refusal(standard, path, PONG)
    assert_q(standard(path, PONG, strides=1, pool=2), SCREENS, net(PIXELS))


def test_a_support_that_the_saved_settings_state(tmp_path):
    net, config = mlp(4, 6, 10), {"Vmin": -2, "Vmax": 8.0, "num_atoms": 5}
    path = saved(tmp_path, {"model": net.state_dict(), "config": config})
    assert_q(standard(path), STATES, net(X).view(-1, 2, 5).softmax(2) @ torch.linspace(-2, 8, 5))
    path = saved(tmp_path, {"model": net.state_dict(), "config": config | {"quantile": True}})
    assert "which kind" in refusal(standard, path)
