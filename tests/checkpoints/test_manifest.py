"""Twenty files that other people trained, against reference play from a separate torch loop."""

from functools import partial

import numpy as np
import pytest

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.spec.options import EvaluateOptions
from tests.checkpoints import odd_agents
from tests.checkpoints.kit import read, refusal, write_spec
from tests.support import manifest_entry, shared

STANDARD = {"assume": "standard"}
READINGS = {
    "sb3/dqn/CartPole-v1_1/CartPole-v1.zip": {"env": None},
    "sb3/dqn/MountainCar-v0_1/MountainCar-v0.zip": {"env": None},
    "sb3/dqn/LunarLander-v2_1/LunarLander-v2.zip": {"env": None},
    "sb3/qrdqn/CartPole-v1_1/CartPole-v1.zip": {"env": None},
    "torch/udacity_dqn_lunarlander.pth": STANDARD,
    "torch/xjh_dueling_cartpole.pth": STANDARD,
    "torch/xjh_noisy_lunarlander.pth": STANDARD,
    "torch/xjh_c51_lunarlander.pth": {"spec": {"head": "categorical", "v_min": -100, "v_max": 100}},
    "torch/kek_dueling_selu_lunarlander.pt": {"spec": {"activation": "selu"}},
    "torch/mehdi_dqn_minmax_mountaincar.pth": {"spec": {"scaling": "minmax"}},
    "keras/keon_dqn_cartpole.h5": STANDARD,
    "tianshou/dqn_cartpole_policy.pth": STANDARD,
    "tianshou/qrdqn_cartpole_policy.pth": STANDARD,
    "tianshou/rainbow_cartpole_checkpoint.pth": STANDARD,
    "tianshou/fqf_cartpole_policy.pth": {"model": odd_agents.Fqf},
    "atari/xjh_dqn_pong.pth": STANDARD,
    "atari/xjh_dueling_ddqn_enduro.pth": STANDARD,
    "atari/bhctsntrk_dueling_bn_pong.pkl": {
        "env": None,
        "model": odd_agents.SingleFrameNorms,
        "env_factory": odd_agents.folded_pong,
    },
    **{
        f"atari/packt_dqn_{game.lower()}.ptm": STANDARD
        | {"env_factory": partial(odd_agents.cropped, f"{game}NoFrameskip-v4")}
        for game in ("Riverraid", "Breakout")
    },
}


def play(warm, tmp_path, name, seeds, max_steps):
    options = {"env": manifest_entry(name)["env"], "max_steps": max_steps} | READINGS[name]
    if "spec" in options:
        options["spec"] = write_spec(tmp_path / "spec.toml", **options["spec"])
    return list(episodes(prepare(shared(name), EvaluateOptions(**options), *warm), seeds))


@pytest.mark.parametrize("name", READINGS)
def test_first_q(warm, tmp_path, name):
    expected = manifest_entry(name)["reference"]["q_first_state_seed0"]
    # The reference's own float32 rounding is 7e-4 for this file, whose |Q| reaches 154.
    limit = 2e-3 if "dueling_bn" in name else 1e-4
    first = play(warm, tmp_path, name, [0], 1)[0].q[0]
    assert first == pytest.approx(expected, rel=1e-4, abs=limit)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * n.startswith("atari")) for n in READINGS]
)
def test_returns(warm, tmp_path, name):
    entry = manifest_entry(name)
    episodes = play(warm, tmp_path, name, entry["reference"]["seeds"], entry.get("max_steps"))
    same = np.isclose([episode.score for episode in episodes], entry["reference"]["returns"])
    print(f"{name}: {same.sum()} of {len(same)} returns match")
    assert same.mean() >= 0.8


def test_the_file_that_no_spec_describes_says_so():
    options = {"env": "CartPole-v1", **STANDARD}
    assert "--model" in refusal(read, shared("tianshou/fqf_cartpole_policy.pth"), **options)
