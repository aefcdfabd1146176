"""`evalsvc inspect`, its draft spec and its probe."""

import json
import zipfile

import pytest
import torch

from evalsvc.api.inspect import inspect
from tests.checkpoints.kit import CARTPOLE, STATES, assert_q, mlp, read, saved, write_spec
from tests.support import random_checkpoint, run_cli, shared


def test_it_shows_bare_weights_and_drafts_a_spec_that_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = mlp(4, 5, 2)
    path = saved(tmp_path, {"q\x1b[2J": net.state_dict()})
    shown = run_cli("inspect", path).stdout
    assert "q?[2J.0  dense      [5, 4]" in shown
    assert "Leaves open  env, gamma" in shown
    found = json.loads(run_cli("inspect", path, "--env", CARTPOLE, "--json").stdout)
    assert (found["parameters"], found["open"]) == (37, ["gamma", "reward_clip", "activation"])
    (tmp_path / "net.pt.toml").write_text(found["draft_spec"])
    assert_q(read(path), STATES, net(torch.tensor(STATES)))
    assert read(path).training.gamma is None


def test_a_file_that_describes_itself_leaves_nothing_open(tmp_path):
    found = inspect(random_checkpoint(tmp_path / "a.pt"), probe=True, episodes=1, workers=1)
    assert (found.open, found.draft_spec, found.stated["gamma"]) == ((), "", 0.99)
    assert [reading.settings for reading in found.probed] == [{}]


def test_what_stops_evaluation_is_shown_with_its_setting(tmp_path):
    found = inspect(saved(tmp_path, mlp(4, 5, 10).state_dict()), env=CARTPOLE)
    assert "10 outputs" in found.problem
    assert '# head = "quantile"' in found.draft_spec


def test_the_probe_finds_a_planted_order_and_stores_nothing(tmp_path, monkeypatch):
    """Pushing towards the pole's lean balances it; read action-major, both actions tie."""
    monkeypatch.chdir(tmp_path)
    lean = torch.tensor([0.0, 0.2, 3.0, 1.0])
    path = saved(tmp_path, {"weight": torch.stack([-lean, lean] * 4)})
    best, *_, worst = inspect(
        path, env=CARTPOLE, probe=True, episodes=2, max_steps=60, workers=1
    ).probed
    assert best.settings["order"] == "quantile_major"
    assert (best.score, worst.score < 15) == (60, True)
    assert list(tmp_path.iterdir()) == [path]


def test_the_probe_tries_wirings_then_centrings(tmp_path):
    sizes = {"fc1": (4, 5), "fc2": (5, 5), "fc3": (5, 5), "value": (5, 1), "advantage": (5, 2)}
    net = torch.nn.ModuleDict({name: torch.nn.Linear(*size) for name, size in sizes.items()})
    spec = write_spec(tmp_path / "spec.toml", activation="tanh")
    found = inspect(
        saved(tmp_path, net.state_dict()), env=CARTPOLE, spec=spec, probe=True, episodes=1
    )
    assert {x.settings["value_stream"][0] for x in found.probed} == {"value", "fc2", "fc3"}
    assert {x.settings.get("centring") for x in found.probed} == {None, "max", "none"}


PROBED = {
    "torch/kek_dueling_selu_lunarlander.pt": ("LunarLander-v3", {"activation": "selu"}),
    "torch/mehdi_dqn_minmax_mountaincar.pth": ("MountainCar-v0", {"scaling": "minmax"}),
    "torch/xjh_c51_lunarlander.pth": (
        "LunarLander-v3",
        {"head": "categorical", "v_min": -100, "v_max": 100},
    ),
    "tianshou/qrdqn_cartpole_policy.pth": (CARTPOLE, {}),
    "torch/udacity_dqn_lunarlander.pth": ("LunarLander-v3", {}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * ("lunar" in n)) for n in PROBED]
)
def test_the_probe_ranks_the_right_reading_first(name):
    env, right = PROBED[name]
    assert inspect(shared(name), env=env, probe=True).probed[0].settings == right


def test_the_probe_finds_sb3s_quantile_order_in_its_bare_weights(tmp_path):

    policy = zipfile.ZipFile(shared("sb3/qrdqn/CartPole-v1_1/CartPole-v1.zip")).extract(
        "policy.pth", tmp_path
    )
    best = inspect(policy, env=CARTPOLE, probe=True, episodes=3).probed[0]
    assert best.settings == {"head": "quantile", "order": "quantile_major"}
