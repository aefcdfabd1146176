"""Each kind of agent on the GPU. Parity, which refuses a wrong model, is against the CPU's own."""

import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import evalsvc
from tests.agents.test_actor_critic import actor_critic
from tests.agents.test_recurrent import recurrent_checkpoint
from tests.rollout.test_rollout import assert_identical, play

pytestmark = pytest.mark.cuda
PONG = "PongNoFrameskip-v4"


def ppo_on_atari(folder):
    env = VecFrameStack(make_atari_env(PONG), 4)
    PPO("CnnPolicy", env, n_steps=8, batch_size=8, device="cpu", seed=0).save(folder / "ppo.zip")
    return folder / "ppo.zip", {"env": PONG, "sample": True}


def onnx_with_a_memory(folder):
    cell, actor, critic = parts = [torch.nn.GRUCell(4, 6), *map(torch.nn.Linear, (6, 6), (2, 1))]

    class Net(torch.nn.ModuleList):
        def forward(self, observation, hidden):
            hidden = cell(observation, hidden)
            return actor(hidden).softmax(1), critic(hidden), hidden

    examples = (torch.zeros(1, 4), torch.zeros(1, 6))
    torch.onnx.export(Net(parts).eval(), examples, folder / "net.onnx", dynamo=False)
    return folder / "net.onnx", {"env": "CartPole-v1"}


KINDS = {
    "sampled": lambda folder: (actor_critic(folder)[0], {"sample": True}),
    "masked": lambda folder: (actor_critic(folder, "Taxi-v4")[0], {"action_mask": True}),
    "atari": ppo_on_atari,
    "lstm": lambda folder: (recurrent_checkpoint(folder, "lstm")[0], {}),
    "r2d2": lambda folder: (recurrent_checkpoint(folder, "gru", "Acrobot-v1", True)[0], {}),
    "onnx": onnx_with_a_memory,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_parity_holds_and_an_episode_depends_on_its_seed_alone(tmp_path, db, kind):
    path, options = KINDS[kind](tmp_path)
    options |= {"device": "cuda", "max_steps": 30}
    run = evalsvc.evaluate(path, episodes=3, workers=1, db=db, **options)
    assert run.engine.device == "cuda" and run.parity.max_abs_error < 1e-4
    together = play(path, db, episodes=9, workers=2, **options)
    assert_identical(together[7:8], play(path, db, episodes=1, seed=7, workers=1, **options))
