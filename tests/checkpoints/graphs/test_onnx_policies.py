"""ONNX files with several inputs and outputs, against the modules that were exported."""

import pytest
import torch
from stable_baselines3 import PPO
from torch import nn

import evalsvc
from evalsvc.api.export import export
from tests.checkpoints.kit import CARTPOLE, STATES, assert_outputs, outputs_along, read, refusal

X = torch.tensor(STATES)
pytestmark = pytest.mark.filterwarnings("ignore")


def exported(tmp_path, modules, forward, examples, **how):
    net = type("Net", (nn.ModuleList,), {"forward": staticmethod(forward)})(modules)
    torch.onnx.export(net.eval(), examples, tmp_path / "net.onnx", dynamo=False, **how)
    return tmp_path / "net.onnx"


@pytest.mark.parametrize("deterministic", [True, False])
def test_the_export_that_stable_baselines3_documents(tmp_path, deterministic):
    """Its outputs are the action, V and the action's log-probability."""
    policy = PPO("MlpPolicy", CARTPOLE, seed=0, device="cpu").policy
    policy.action_net.weight.data *= 100
    path = exported(tmp_path, [policy], lambda x: policy(x, deterministic), (X[:1],))
    chances = policy.get_distribution(X).distribution.probs
    found = outputs_along(read(path, env=CARTPOLE), STATES)
    assert_outputs(found, policy=chances, value=policy.predict_values(X))


def test_unnamed_logits_beside_a_value_could_be_q(tmp_path):
    actor, critic = heads = [nn.Linear(4, 2), nn.Linear(4, 1)]
    path = exported(tmp_path, heads, lambda x: (critic(x), actor(x)), (X[:1],))
    assert 'head = "policy"' in refusal(read, path, env=CARTPOLE)
    found = outputs_along(read(path, {"head": "policy", "reward_scale": 3}, env=CARTPOLE), STATES)
    assert_outputs(found, logits=actor(X), value=3 * critic(X))


@pytest.mark.parametrize("free_batch", [True, False])
def test_an_lstm_policy_with_a_mask_input_all_the_way(tmp_path, db, free_batch):
    torch.manual_seed(0)
    lstm, actor, critic = modules = [nn.LSTM(4, 2, 2), nn.Linear(2, 2), nn.Linear(2, 1)]

    def forward(obs, h, c, mask):
        y, (h, c) = lstm(obs[None], (h, c))
        return (actor(y[0]) + mask.log()).softmax(1), critic(y[0]), c, h

    names = {"input_names": ["obs", "h", "c", "mask"], "output_names": ["p", "v", "cn", "hn"]}
    axes = {name: {int(name[0] in "hc"): "batch"} for one in names.values() for name in one}
    examples = (X[:1], torch.zeros(2, 1, 2), torch.zeros(2, 1, 2), torch.ones(1, 2))
    path = exported(
        tmp_path, modules, forward, examples, dynamic_axes=axes if free_batch else {}, **names
    )
    expected = {"policy": actor(lstm(X)[0]).softmax(1), "value": critic(lstm(X)[0])}
    assert_outputs(outputs_along(read(path, env=CARTPOLE), STATES), **expected)
    if free_batch:
        run = evalsvc.evaluate(path, env=CARTPOLE, episodes=3, workers=1, db=db)
        assert run.parity.max_abs_error < 1e-5 and run.parity.states > run.steps
        export(path, tmp_path / "own.onnx", env=CARTPOLE)
        assert_outputs(outputs_along(read(tmp_path / "own.onnx"), STATES), **expected)


def test_a_gru_q_network_with_the_previous_action(tmp_path):
    cell, head = modules = [nn.GRUCell(6, 3), nn.Linear(3, 2)]

    def forward(obs, hidden, action):
        hidden = cell(torch.cat([obs, nn.functional.one_hot(action, 2).float()], 1), hidden)
        return head(hidden), hidden

    actions, hidden, rows = torch.tensor([0, 1, 1, 0, 1, 0, 0]), torch.zeros(1, 3), []
    examples, names = (X[:1], hidden, actions[:1]), ["x", "state", "prev_action"]
    path = exported(tmp_path, modules, forward, examples, input_names=names)
    for step in range(len(X)):
        q, hidden = forward(X[step : step + 1], hidden, actions[step : step + 1])
        rows.append(q)
    found = outputs_along(read(path, env=CARTPOLE), STATES, previous_action=actions.numpy())
    assert_outputs(found, q=torch.cat(rows))
