"""`--model`, and a live module from inside a training loop."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import evalsvc
from evalsvc.export.foreign import module_outputs
from evalsvc.networks.q_network import QNetwork
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_outputs,
    assert_q,
    mlp,
    outputs_along,
    read,
    refusal,
    saved,
    small_convs,
    write_spec,
)
from tests.support import random_weights, run_cli, small_network

X = torch.tensor(STATES)


class Residual(nn.Module):
    def __init__(self, state_size=4, action_size=2):
        super().__init__()
        self.inner, self.norm = mlp(state_size, 5, state_size), nn.BatchNorm1d(state_size)
        self.drop, self.out = nn.Dropout(), nn.Linear(state_size, action_size)

    def forward(self, x):
        self.last = self.norm(x.float() + self.inner(x.float()))  # defeats a plain deepcopy
        return self.out(self.drop(self.last))


@pytest.mark.parametrize(
    "factory",
    [
        Residual,
        lambda observation_shape, actions: Residual(observation_shape[0], actions),
        lambda n_actions, obs_dim, seed=0: Residual(obs_dim, n_actions),
    ],
)
def test_a_factory_is_filled_from_the_online_copy(tmp_path, factory):
    net = Residual()
    net(X)
    tree = {"target": Residual().state_dict(), "net": nn.DataParallel(net).state_dict()}
    agent = read(saved(tmp_path, tree), env=CARTPOLE, model=factory)
    assert_q(agent, STATES, net.eval()(X))
    np.testing.assert_allclose(
        module_outputs(agent.body, {"observation": STATES})["q"], net(X).detach(), atol=1e-6
    )


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: mlp(4, 5, 2), "has no place for 4.weight"),
        (lambda: mlp(4, 6, 2, 2), "has shape [5, 4], but the module's has [6, 4]"),
        (Residual, "the module wants inner.0.weight"),
        (lambda config: None, "needs 'config'"),
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: "net", "not a path or a torch.nn.Module"),
        (lambda: nn.Sequential(*mlp(4, 5, 2, 2), nn.Flatten(0)), "not Q [batch, 2]"),
        ("no_such_package:build", "Cannot load"),
    ],
)
def test_a_wrong_factory_is_explained(tmp_path, factory, cause):
    path = saved(tmp_path, mlp(4, 5, 2, 2).state_dict())
    assert cause in refusal(read, path, env=CARTPOLE, model=factory)


def test_a_module_that_draws_at_random_is_refused():
    net = mlp(4, 5, 2)
    net.register_forward_hook(lambda _, __, q: q + torch.rand(2))
    assert "two answers" in refusal(read, net, env=CARTPOLE)


@pytest.mark.parametrize("divides", [False, True])
def test_pixels_are_divided_exactly_once(divides):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    q = net(torch.tensor(SCREENS) / 255)
    if divides:
        net.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255.0)
    else:
        assert "--assume standard" in refusal(read, net, env=PONG)
    assert_q(read(net, env=PONG, assume=None if divides else "standard"), SCREENS, q)


def test_only_scaling_or_an_assumption_says_what_a_module_saw(tmp_path):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    path, how = saved(tmp_path, net.state_dict()), {"env": PONG, "model": lambda: net}
    assert 'scaling = "none"' in refusal(read, path, {"gamma": 0.9}, **how)
    assert_q(read(path, {"scaling": "none"}, **how), SCREENS, net(torch.tensor(SCREENS).float()))


@pytest.mark.parametrize("first", [lambda x: x - x.roll(1, 1), lambda x: x.clamp(0, 1)])
def test_a_small_answer_to_white_is_no_proof_of_scaling(first):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    net.register_forward_pre_hook(lambda _, inputs: first(inputs[0]))
    assert "scaling" in refusal(read, net, env=PONG)
    assert_q(read(net, env=PONG, assume="standard"), SCREENS, net(torch.tensor(SCREENS) / 255))


@pytest.mark.parametrize("first", [lambda x: x / x.max(), lambda x: x / 255 if x.max() > 1 else x])
def test_a_module_that_takes_either_scale_needs_no_reading(first):
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    net.register_forward_pre_hook(lambda _, inputs: first(inputs[0]))
    assert_q(read(net, env=PONG), SCREENS, net(torch.tensor(SCREENS).float()))


class ForTianshou(nn.Sequential):
    def forward(self, obs, state=None, info=None):
        return super().forward(obs), state


def test_a_module_for_tianshou_is_not_given_scaled_pixels_unasked():
    net = ForTianshou(small_convs(), nn.Linear(294, 6))
    assert "--assume tianshou" in refusal(read, net, env=PONG)
    assert_q(read(net, env=PONG, assume="tianshou"), SCREENS, net(torch.tensor(SCREENS).float())[0])


def with_camera(nested):
    """CartPole, seen as twelve white pixels."""
    image, white = gym.spaces.Box(0, 255, (3, 2, 2), np.uint8), np.full((3, 2, 2), 255, np.uint8)
    space, seen = (gym.spaces.Dict(image=image), {"image": white}) if nested else (image, white)
    return lambda: gym.wrappers.TransformObservation(gym.make(CARTPOLE), lambda _: seen, space)


def test_tianshou_scales_no_pixels_in_any_environment(tmp_path):
    path = saved(tmp_path, mlp(12, 5, 2).state_dict())
    for nested in (False, True):
        seen = read(path, env_factory=with_camera(nested), assume="tianshou").observation
        assert (seen.parts[0].seen if nested else seen).divisor == (1,)


@pytest.mark.parametrize("onnx", [False, True])
def test_an_image_in_a_flat_dict_is_not_scaled_unasked(tmp_path, onnx):
    source, how = mlp(12, 5, 2), {"env_factory": with_camera(nested=True)}
    if onnx:
        torch.onnx.export(source, (torch.zeros(1, 12),), tmp_path / "net.onnx", dynamo=False)
        source = tmp_path / "net.onnx"
    assert 'scaling = "none"' in refusal(read, source, **how)
    assert read(source, assume="standard", **how).observation.parts[0].seen.divisor == (255,)


@pytest.mark.parametrize("gain", [0, 1 / 255, 1])
def test_a_nested_image_needs_a_reading_only_where_that_matters(gain):
    net, how = nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), {"env_factory": with_camera(True)}
    net.register_forward_pre_hook(lambda _, inputs: inputs[0]["image"] * gain)
    if gain == 1:
        assert 'scaling = "none"' in refusal(read, net, **how)
    else:
        white = np.full((1, 12), 255, np.float32)
        assert_q(read(net, **how), white, net({"image": torch.tensor(white)}), **how)


def test_verify_reads_pixels_as_the_first_release_did(tmp_path, db):
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    how = {"model": lambda: net, "env_factory": with_camera(False), "db": db, "workers": 1}
    # It ran with no reading, and so recorded none.
    spec = write_spec(tmp_path / "net.toml", scaling="standard")
    run = evalsvc.evaluate(saved(tmp_path, net.state_dict()), episodes=1, **how)
    spec.unlink()
    assert "gives the same ONNX model" in evalsvc.verify(run.run_id, **how).model_dump_json()


def test_a_live_module_and_its_loop_are_left_as_they_were(db):
    net = Residual()
    net(X).sum().backward()
    net.drop.eval()
    net.out.double()

    def snapshot():
        tensors = [(t.dtype, t.tolist()) for t in net.state_dict().values()]
        generators = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        gradients = [(p.requires_grad, p.grad.tolist()) for p in net.parameters()]
        return tensors, generators, gradients, [part.training for part in net.modules()]

    before = snapshot()
    run = evalsvc.evaluate(net, env=CARTPOLE, episodes=3, workers=1, db=db)
    assert snapshot() == before
    assert torch.is_grad_enabled()
    assert run.parity.max_abs_error < 1e-5
    net.out.bias.data += 1
    assert read(net, env=CARTPOLE).checkpoint.checkpoint_id != run.checkpoint.checkpoint_id


def test_our_own_live_network_keeps_its_streams():
    network = small_network(dueling=True)
    assert (
        read(QNetwork.from_weights(random_weights(network)), env=CARTPOLE).body.network == network
    )


def test_the_command_line_names_a_module_and_an_environment(tmp_path, monkeypatch, db):
    (tmp_path / "my_own_nets.py").write_text(
        "import gymnasium as gym\nfrom torch import nn\n"
        "def build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(8, 2), nn.Softplus())\n"
        "def env():\n    return gym.wrappers.FrameStackObservation(gym.make('CartPole-v1'), 2)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    net = nn.Sequential(nn.Flatten(), nn.Linear(8, 2), nn.Softplus())
    code = ["--model", "my_own_nets:build", "--env-factory", "my_own_nets:env"]
    result = run_cli(
        "evaluate", saved(tmp_path, net.state_dict()), *code, "--episodes", 1, "--db", db, "--json"
    )
    env = gym.wrappers.FrameStackObservation(gym.make(CARTPOLE), 2)
    observation, steps, over = env.reset(seed=0)[0], 0, False
    while not over:
        observation, _, over, _, _ = env.step(int(net(torch.tensor(observation)[None]).argmax()))
        steps += 1
    assert f'"steps":{steps},' in result.stdout
    assert '"env_id":"my_own_nets.env"' in result.stdout


@pytest.mark.parametrize("gives", ["logits", "probabilities", "distribution"])
def test_an_actor_critic_of_the_users_own(tmp_path, gives):
    class Net(nn.ModuleList):
        def forward(self, x):
            logits, value = self[0](x), self[1](x)
            if gives == "distribution":
                return torch.distributions.Categorical(logits=logits), value[:, 0]
            return (logits, value) if gives == "logits" else (value, logits.softmax(1))

    net = Net([mlp(4, 5, 2, activation=nn.Mish), nn.Linear(4, 1)])
    path, how = saved(tmp_path, net.state_dict()), {"env": CARTPOLE, "model": lambda: net}
    stated = {"reward_scale": 3}
    if gives != "distribution":
        assert 'head = "policy"' in refusal(read, path, **how)
        stated["head"] = "policy"
    agent, expected = read(path, stated, **how), {"value": 3 * net[1](X)}
    assert_outputs(outputs_along(agent, STATES), policy=net[0](X).softmax(1), **expected)
    assert_outputs(module_outputs(agent.body, {"observation": STATES}), **expected)
