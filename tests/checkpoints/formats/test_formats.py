"""Flax, torch.export, Q-tables, skrl and d3rlpy."""

import collections
import io
import json
import pickle
import random

import gymnasium as gym
import msgpack
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from torch import nn
from torch.nn import functional as F

from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_q,
    dueling,
    mlp,
    q_of,
    read,
    refusal,
    saved,
    small_convs,
    standard,
)
from tests.checkpoints.test_bad_input import altered, read_or_refuse, unzipped, zipped
from tests.checkpoints.test_peers import save_sb3, sb3_q

pytestmark = pytest.mark.filterwarnings("ignore")
X, PIXELS = torch.tensor(STATES), torch.tensor(SCREENS) / 255
LAKE, CELLS = "FrozenLake-v1", np.arange(16)
TABLE = np.random.default_rng(0).random((16, 4)) * (CELLS < 14)[:, None]


def flax_bytes(tree):
    """As flax.serialization.to_bytes writes it."""

    def pack(array):
        return msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))

    return msgpack.packb(tree, default=pack)


def flax_layers(kind, layers, axes):
    return {
        f"{kind}_{index}": {
            "bias": layer.bias.detach().numpy(),
            "kernel": layer.weight.detach().permute(axes).numpy(),
        }
        for index, layer in enumerate(layers)
    }


@pytest.mark.parametrize("write", [flax_bytes, pickle.dumps])
def test_flax(tmp_path, write):
    convs, head = small_convs()[:-1], mlp(294, 9, 9, 6)
    params = flax_layers("Conv", convs[::2], (2, 3, 1, 0)) | flax_layers("Dense", head[::2], (1, 0))
    state = {"params": {"params": params}, "opt_state": {"mu": params}, "step": 7}
    (tmp_path / "net").write_bytes(write(state))
    assert "--assume standard" in refusal(read, tmp_path / "net", env=PONG)
    agent = standard(tmp_path / "net", PONG)
    assert_q(agent, SCREENS, head(convs(PIXELS).permute(0, 2, 3, 1).flatten(1)))
    assert agent.checkpoint.train_steps == 7


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 3, 8, 4, 1), nn.BatchNorm2d(3)
        self.hidden = nn.Sequential(nn.Linear(300, 9), nn.LayerNorm(9), nn.SiLU(), nn.Dropout())
        self.value, self.advantage, self.gain = nn.Linear(9, 1), nn.Linear(9, 6), torch.rand(6)

    def forward(self, x):
        x = F.max_pool2d(F.leaky_relu(self.norm(self.conv(x.float() / 255)), 0.2), 2)
        x = self.hidden(x.view(x.size(0), -1))
        return dueling(self.value(x).expand(-1, 6), self.advantage(x)) * self.gain


@pytest.mark.parametrize("dynamic", [None, ({0: torch.export.Dim("batch")},)])
def test_torch_export(tmp_path, dynamic):
    net, screens, path = Dueling(), torch.tensor(SCREENS), tmp_path / "net.pt2"
    torch.export.save(torch.export.export(net, (screens,), dynamic_shapes=dynamic), path)
    assert "training mode" in refusal(read, path, env=PONG)
    net(screens)
    torch.export.save(torch.export.export(net.eval(), (screens,), dynamic_shapes=dynamic), path)
    assert_q(read(path, env=PONG), SCREENS, net(screens))


def test_an_unknown_exported_operator_is_named(tmp_path):
    net = mlp(4, 5, 2, activation=nn.Hardswish)
    torch.export.save(torch.export.export(net, (X,)), tmp_path / "net.pt2")
    assert "hardswish" in refusal(read, tmp_path / "net.pt2", env=CARTPOLE)


VISITED = dict(enumerate(TABLE[:14]))
TABLES = {
    "npy": lambda file: np.save(file, np.asfortranarray(TABLE)),
    "npz": lambda file: np.savez_compressed(file, q_table=TABLE, visits=TABLE * 9, rewards=CELLS),
    "unnamed npz": lambda file: np.savez(file, TABLE),
    "dict in npy": lambda file: np.save(file, VISITED),
    "array": lambda file: pickle.dump(TABLE, file),
    "named": lambda file: pickle.dump({"Q": TABLE, "env_id": LAKE}, file),
    "lists": lambda file: pickle.dump(TABLE.tolist(), file),
    "rows": lambda file: pickle.dump({np.int64(s): row for s, row in VISITED.items()}, file),
    "pairs": lambda file: pickle.dump(
        collections.defaultdict(float, {at: q for at, q in np.ndenumerate(TABLE) if q}), file
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_q_tables(tmp_path, kind):
    with (tmp_path / "table").open("wb") as file:
        TABLES[kind](file)
    assert_q(read(tmp_path / "table", env=LAKE), CELLS, TABLE)


@pytest.mark.parametrize("kind", ["array", "rows", "pairs"])
def test_a_table_by_tuples(tmp_path, kind):
    table = np.random.default_rng(0).standard_normal((32, 11, 2, 2))
    table[22:] = 0
    rows = {(*at[:2], bool(at[2])): table[at] for at in np.ndindex(22, 11, 2)}
    pairs = {(hand, action): float(row[action]) for hand, row in rows.items() for action in (0, 1)}
    path = tmp_path / "q.pkl"
    path.write_bytes(pickle.dumps({"array": table, "rows": rows, "pairs": pairs}[kind]))
    hands = np.array([[4, 1, 0], [21, 10, 1], [14, 1, 1], [25, 3, 0]])
    assert_q(read(path, env="Blackjack-v1"), hands.astype("f4"), table[tuple(hands.T)])
    assert "--env-factory" in refusal(read, path, env=CARTPOLE)


def test_a_table_by_state_counts_as_the_environment_does(tmp_path):
    def make():
        cells = gym.spaces.Discrete(16, start=1)
        return gym.wrappers.TransformObservation(gym.make(LAKE), lambda cell: cell + 1, cells)

    (path := tmp_path / "q.pkl").write_bytes(pickle.dumps({s + 1: q for s, q in VISITED.items()}))
    assert_q(read(path, env=LAKE, env_factory=make), CELLS + 1, TABLE, env_factory=make)


def test_a_table_keeps_a_lead_too_small_for_float32(tmp_path):
    np.save(tmp_path / "q.npy", np.ones((16, 4)) + np.eye(4)[2] * 1e-12)
    assert set(q_of(read(tmp_path / "q.npy", env=LAKE), CELLS).argmax(axis=1)) == {2}


def test_a_table_needs_its_own_discrete_states(tmp_path):
    np.save(tmp_path / "q.npy", TABLE[:4, :2])
    assert "no discrete states" in refusal(read, tmp_path / "q.npy", env=CARTPOLE)
    np.save(tmp_path / "q.npy", TABLE)
    assert "64 discrete states" in refusal(read, tmp_path / "q.npy", env="FrozenLake8x8-v1")


@pytest.mark.parametrize("key", ["observation_preprocessor", "state_preprocessor"])
def test_skrl_applies_its_scaler(tmp_path, key):
    net, scaler = mlp(4, 8, 2), {"running_mean": X[0], "running_variance": X[1] ** 2 / 9}
    agent = standard(saved(tmp_path, {"q_network": net.state_dict(), key: scaler}))
    assert_q(agent, STATES, net(((X - X[0]) / X[1].abs() * 3).clamp(-5, 5)))


def test_skrl_leaves_out_a_scaler_of_states_that_saw_none(tmp_path):
    net, scaler = mlp(4, 8, 2), {"running_mean": X[0] * 0, "running_variance": X[0] ** 0}
    scaler["current_count"] = torch.ones(())
    agent = standard(saved(tmp_path, {"q_network": net.state_dict(), "state_preprocessor": scaler}))
    assert_q(agent, STATES * 9, net(X * 9))


def test_d3rlpy_applies_its_scaler_or_asks_for_it(tmp_path):
    net, file = mlp(4, 8, 8, 2, activation=nn.SiLU), io.BytesIO()
    weights = {key: net.state_dict(prefix="0.") for key in ("q_funcs", "targ_q_funcs")}
    assert "d3rlpy's save_model" in refusal(standard, saved(tmp_path, weights))
    torch.save(weights, file)
    parts = {
        "observation_scaler": ("min_max", {"minimum": [0] * 4, "maximum": [4] * 4}),
        "reward_scaler": ("none", {}),
        "encoder_factory": ("default", {"activation": "swish"}),
        "q_func_factory": ("mean", {}),
    }
    params = {key: {"type": kind, "params": more} for key, (kind, more) in parts.items()}
    config = {"type": "dqn", "params": params | {"gamma": 0.9, "n_critics": 1}}
    document = {"torch": file.getvalue(), "version": "2.8.1"}
    document["config"] = json.dumps({"action_size": 2, "config": config})
    (tmp_path / "model.d3").write_bytes(pickle.dumps(document))
    assert_q(read(tmp_path / "model.d3", env=CARTPOLE), STATES, net(X / 2 - 1))


def test_altered_files_are_read_or_refused(tmp_path):
    net, path, generator = mlp(4, 3, 2), tmp_path / "file", random.Random(0)
    torch.export.save(torch.export.export(net, (X,)), tmp_path / "net.pt2")
    members = unzipped((tmp_path / "net.pt2").read_bytes())
    np.save(tmp_path / "q.npy", TABLE)
    flax = flax_bytes({"params": flax_layers("Dense", net[::2], (1, 0))})
    for _ in range(40):
        name = generator.choice([name for name in members if name.endswith(".json")])
        program = zipped(members | {name: altered(members[name], generator)})
        plain = (flax, (tmp_path / "q.npy").read_bytes(), pickle.dumps(VISITED))
        for data in (program, *(altered(data, generator) for data in plain)):
            path.write_bytes(data)
            read_or_refuse(path)


def test_a_compiled_policy_in_an_sb3_zip(tmp_path):
    model, path = save_sb3(tmp_path, DQN, CARTPOLE)
    q = sb3_q(model, STATES)
    model.policy = torch.compile(model.policy, backend="eager")
    model.save(path)
    assert_q(read(path, env=CARTPOLE), STATES, q)
