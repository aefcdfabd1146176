"""Our own format, the Breakout series' dicts, and finding checkpoints in folders."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from evalsvc.checkpoints.find import find_checkpoints
from evalsvc.checkpoints.load import describes_itself
from tests.checkpoints.kit import SCREENS, assert_q, dueling, mlp, read, refusal, saved
from tests.support import FACTS, random_checkpoint, random_weights, save_checkpoint, small_network


def test_a_native_file_holds_all_that_evaluation_needs(tmp_path):
    weights = random_weights(small_network("ALE/Pong-v5", dueling=True, noisy=True))
    path = save_checkpoint(tmp_path / "a.pt", weights, "ALE/Pong-v5", step=50, sticky_prob=0.25)
    document = torch.load(path, weights_only=True)
    assert document["format_version"] == 1
    assert torch.__version__.startswith(document["versions"]["torch"])
    agent = read(path, assume="cleanrl")  # meant for other files
    assert (agent.body.network, agent.training) == (weights.network, FACTS)
    assert (agent.checkpoint.train_steps, agent.play.sticky_prob, agent.play.serve) == (
        50,
        0.25,
        None,
    )
    for name, array in weights.arrays.items():
        np.testing.assert_array_equal(agent.body.arrays[name], array)
    assert read(path, env="PongNoFrameskip-v4").play.sticky_prob is None
    assert "has uint8 observations of shape [4, 84, 84] and 4" in refusal(
        read, path, env="ALE/Breakout-v5"
    )
    assert "Remove activation" in refusal(read, path, {"activation": "tanh"})
    assert describes_itself(path)


def test_the_same_weights_write_the_same_bytes(tmp_path):
    first, second = (random_checkpoint(tmp_path / name).read_bytes() for name in ("a.pt", "b.pt"))
    assert first == second


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    before = random_checkpoint(tmp_path / "a.pt").read_bytes()

    def fill_the_disk(_, file):
        file.write(b"PK")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        random_checkpoint(tmp_path / "a.pt", seed=1)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_format_version_1_still_opens():
    """Its V is 5 and its A is (1, 3, 2) in every state."""
    agent = read(Path(__file__).with_name("version-1.pt"))
    assert_q(agent, np.zeros((1, 2), np.float32), np.array([[4.0, 6.0, 5.0]]))
    assert (agent.play.env, agent.training, agent.checkpoint.train_steps) == (
        "MountainCar-v0",
        FACTS,
        5000,
    )


def test_a_newer_format_is_refused(tmp_path):
    document = torch.load(random_checkpoint(tmp_path / "a.pt")) | {
        "format_version": 3,
        "network": 1,
    }
    assert "Upgrade evalsvc" in refusal(read, saved(tmp_path, document))


class SeriesNet(nn.Module):
    def __init__(self, is_dueling):
        super().__init__()
        convs = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)
        features = nn.Sequential(*(part for conv in convs for part in (conv, nn.ReLU())))
        self.feature_extractor = nn.ModuleDict({"features": features})
        if is_dueling:
            self.value_stream, self.advantage_stream = mlp(3136, 512, 1), mlp(3136, 512, 4)
        else:
            self.q_head = mlp(3136, 512, 4)

    def forward(self, screens):
        x = self.feature_extractor.features(screens / 255).flatten(1)
        if hasattr(self, "q_head"):
            return self.q_head(x)
        return dueling(self.value_stream(x), self.advantage_stream(x))


@pytest.mark.parametrize(
    ("version", "algorithm", "parameters"),
    [(1, "double", 1_686_180), (2, "dueling-double", 3_292_837), (3, "dueling-double", 3_292_837)],
)
def test_the_series(tmp_path, version, algorithm, parameters):
    net = SeriesNet(version > 1)
    document = {
        "format_version": version,
        "algorithm": "double_dqn",
        "model_config": {"num_actions": 4, "input_shape": (4, 84, 84), "hidden_dim": 512},
        "online_network": net.state_dict(),
        "config": {"gamma": 0.99, "reward_clip": True, "seed": 11},
        "global_step": 500_000,
    }
    if version > 1:
        document["architecture"] = "dueling"
    if version < 3:
        document["target_network"] = SeriesNet(version > 1).state_dict()
        document["optimizer"] = torch.optim.Adam(net.parameters()).state_dict()
        document["rng_state"] = {"numpy": np.random.get_state()}
    agent = read(saved(tmp_path, document))
    assert_q(agent, SCREENS, net(torch.tensor(SCREENS)))
    found = agent.checkpoint
    assert (found.algorithm, found.parameters, found.train_steps) == (
        algorithm,
        parameters,
        500_000,
    )
    assert (agent.play.env, agent.play.serve, agent.play.max_steps) == (
        "ALE/Breakout-v5",
        "fire",
        27_000,
    )
    assert agent.training.model_dump() == {
        "gamma": 0.99,
        "reward_clip": True,
        "life_loss_terminal": False,
    }
    assert "Upgrade" in refusal(read, saved(tmp_path, document | {"format_version": 4}))


def test_folders_are_ordered_by_step_and_side_files_are_skipped(tmp_path):
    net = mlp(4, 5, 2)
    save_checkpoint(tmp_path / "zebra.pt", random_weights(small_network()), step=70)
    for name in (
        "rl_model_1000_steps.pth",
        "Pong-v4_0.5M.pth",
        "dqn_900",
        "replay_dqn_2k.pt",
        "best.pt",
    ):
        saved(tmp_path, net.state_dict(), name)
    saved(tmp_path, torch.optim.SGD(net.parameters()).state_dict(), "optimizer.pt")
    for name in (
        "step-80.pt",
        "notes.txt",
        "LICENSE",
        "best.toml",
        ".1.partial",
        "replay_buffer.pkl",
    ):
        (tmp_path / name).write_text("text")
    assert [path.name for path in find_checkpoints([tmp_path, tmp_path / "best.pt"])] == [
        "zebra.pt",
        "step-80.pt",  # broken, and so to be reported
        "dqn_900",
        "rl_model_1000_steps.pth",
        "replay_dqn_2k.pt",
        "Pong-v4_0.5M.pth",
        "best.pt",
    ]


def test_subfolders_are_searched_but_not_the_stores(tmp_path):
    assert "holds no checkpoints" in refusal(find_checkpoints, [tmp_path])
    wanted = random_checkpoint(tmp_path / "runs" / "seed-1" / "a.pt")
    random_checkpoint(tmp_path / "evidence" / "evalsvc.duckdb.files" / "models" / "kept.onnx")
    assert find_checkpoints([tmp_path]) == [wanted]
