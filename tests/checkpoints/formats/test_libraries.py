"""Files that Flax, skrl and d3rlpy save, against those libraries' own predictions."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from evalsvc.export.parity import reference_outputs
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
    standard,
)

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.tensor(STATES)


@pytest.fixture
def nn():
    return pytest.importorskip(
        "flax.linen", reason="it brings uvloop, which would change our server"
    )


def flax_model(nn, forward, x):
    """Random variables for a compact module, and its output with them."""
    import jax

    module, generator = (
        type("Net", (nn.Module,), {"__call__": nn.compact(forward)})(),
        np.random.default_rng(0),
    )

    def drawn(like):
        offset = 0.5 if like.ndim > 1 else 0
        return (generator.random(like.shape, np.float32) - offset) / 4

    variables = jax.tree.map(drawn, jax.eval_shape(module.init, jax.random.key(0), x))
    return variables, np.asarray(jax.jit(module.apply)(variables, x))


def flax_file(tmp_path, tree):
    from flax.serialization import to_bytes

    (tmp_path / "net.cleanrl_model").write_bytes(to_bytes(tree))
    return tmp_path / "net.cleanrl_model"


@pytest.mark.parametrize("batch", [False, True])
def test_flax_norms(tmp_path, nn, batch):
    """The second norm follows the first Dense, and a layer norm is of each pixel's channels."""

    def forward(self, x):
        def normed(y):
            return nn.relu((nn.BatchNorm(True) if batch else nn.LayerNorm())(y))

        x = normed(nn.Conv(3, (8, 8), 4, "VALID")(x / 255)).reshape(len(x), -1)
        return nn.Dense(6)(normed(nn.Dense(9)(normed(nn.Dense(9)(x)))))

    variables, q = flax_model(nn, forward, SCREENS.transpose(0, 2, 3, 1))
    agent = standard(flax_file(tmp_path, variables), PONG)
    assert_q(agent, SCREENS, q)
    np.testing.assert_allclose(
        reference_outputs(agent, {"observation": SCREENS})["q"], q, atol=1e-5
    )
    if batch:
        assert "batch_stats" in refusal(standard, flax_file(tmp_path, variables["params"]), PONG)


def test_cleanrls_jax_c51_states_its_support_among_its_arguments(tmp_path, nn):
    def forward(self, x):
        logits = nn.Dense(10)(nn.relu(nn.Dense(7)(x))).reshape(-1, 2, 5)
        return nn.softmax(logits) @ np.linspace(-30, 90, 5)

    variables, q = flax_model(nn, forward, STATES)
    args = {"env_id": CARTPOLE, "n_atoms": 5, "v_min": -30, "v_max": 90}
    path = flax_file(tmp_path, {"model_weights": variables, "args": args})
    assert_q(read(path, assume="cleanrl"), STATES, q)


def test_cleanrls_jax_ppo(tmp_path, nn):
    def torso(self, x):
        x = nn.relu(nn.Conv(3, (8, 8), 4, "VALID")(x / 255)).reshape(len(x), -1)
        return nn.relu(nn.Dense(9)(x))

    network, hidden = flax_model(nn, torso, SCREENS.transpose(0, 2, 3, 1))
    actor, logits = flax_model(nn, lambda self, x: nn.Dense(6)(x), hidden)
    critic, value = flax_model(nn, lambda self, x: nn.Dense(1)(x), hidden)
    args = {"env_id": "Pong-v5", "gamma": 0.9} | {f"setting_{n}": n for n in range(60)}
    agent = read(flax_file(tmp_path, [args, [network, actor, critic]]), env=PONG, assume="cleanrl")
    expected = {"logits": torch.tensor(logits), "value": torch.tensor(value)}
    assert_outputs(outputs_along(agent, SCREENS), **expected)
    assert agent.training.gamma == 0.9


def skrl_agent(tmp_path, algorithm, outputs):
    pytest.importorskip("skrl")
    from skrl.agents.torch import dqn, ppo
    from skrl.models.torch import DeterministicMixin, Model
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    env = gym.make(CARTPOLE)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    spaces["device"] = "cpu"

    class Net(DeterministicMixin, Model):
        def __init__(self, size):
            Model.__init__(self, **spaces)
            DeterministicMixin.__init__(self)
            self.net = mlp(4, 8, 8, size)

        def compute(self, inputs, role):
            return self.net(inputs["observations"]), {}

    scaled = {"observation": X} | ({"value": X[:, :1] * 30 + 9} if "value" in outputs else {})
    settings = {}
    for name, data in scaled.items():
        settings[f"{name}_preprocessor"] = RunningStandardScaler
        settings[f"{name}_preprocessor_kwargs"] = {"size": data.shape[1], "device": "cpu"}
    models = {role: Net(size) for role, size in outputs.items()}
    agent = {"dqn": dqn.DQN, "ppo": ppo.PPO}[algorithm](models=models, cfg=settings, **spaces)
    for name, data in scaled.items():
        agent.checkpoint_modules[f"{name}_preprocessor"](data / 9, train=True)
    agent.save(str(tmp_path / "agent.pt"))
    return agent, {"observations": agent.checkpoint_modules["observation_preprocessor"](X)}


def test_skrl_dqn(tmp_path):
    agent, seen = skrl_agent(tmp_path, "dqn", {"q_network": 2, "target_q_network": 2})
    assert_q(standard(tmp_path / "agent.pt"), STATES, agent.q_network.act(seen)[0])


def test_skrl_ppo_gives_v_in_units_of_reward(tmp_path):
    agent, seen = skrl_agent(tmp_path, "ppo", {"policy": 2, "value": 1})
    value = agent.checkpoint_modules["value_preprocessor"](agent.value.act(seen)[0], inverse=True)
    found = outputs_along(standard(tmp_path / "agent.pt", activation="relu"), STATES)
    assert_outputs(found, logits=agent.policy.act(seen)[0], value=value)


@pytest.mark.parametrize("kind", ["Mean", "QR", "IQN", "DiscreteBC", "DiscreteSAC"])
def test_d3rlpy(tmp_path, kind):
    d3rlpy = pytest.importorskip("d3rlpy", reason="its latest release pins an older Gymnasium")
    encoder = d3rlpy.models.VectorEncoderFactory([8, 8], "tanh", use_batch_norm=kind == "QR")
    scaler = d3rlpy.preprocessing.StandardObservationScaler(STATES[0], STATES[1] ** 2 + 1)
    settings = {"actor_encoder_factory" if "SAC" in kind else "encoder_factory": encoder}
    if has_q := "Discrete" not in kind:
        settings["q_func_factory"] = getattr(d3rlpy.models, f"{kind}QFunctionFactory")()
    config = getattr(d3rlpy.algos, "DQNConfig" if has_q else f"{kind}Config")
    model = config(observation_scaler=scaler, **settings).create(device="cpu:0")
    model.create_impl((4,), 2)
    model.save(str(tmp_path / "model.d3"))
    found = outputs_along(read(tmp_path / "model.d3", env=CARTPOLE), STATES)
    assert (found["q" if has_q else "policy"].argmax(1) == model.predict(STATES)).all()
    if has_q:
        q = np.stack([model.predict_value(STATES, np.full(7, a)) for a in (0, 1)], axis=1)
        assert_outputs(found, q=torch.tensor(q))
    else:
        actor = getattr(model.impl.modules, "policy" if "SAC" in kind else "imitator")
        assert_outputs(found, policy=actor(scaler.transform(X)).probs)
