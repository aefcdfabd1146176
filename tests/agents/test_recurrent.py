"""A recurrent Q-network all the way, against torch's own LSTM and GRU in a plain loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import evalsvc
from evalsvc.api.plot import plot
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.spec.agent import Weights
from evalsvc.spec.network import Layer, Network, Observation
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from tests.rollout.test_rollout import assert_identical, play
from tests.support import save_checkpoint

UNITS = 12


def recurrent_checkpoint(folder, cell, env="CartPole-v1", previous=False):
    """The file, and the same network as a function of one step and torch's hidden state."""
    torch.manual_seed(3)
    space, actions = gym.make(env).observation_space, int(gym.make(env).action_space.n)
    states = int(getattr(space, "n", 0))
    width = (states or space.shape[0]) + previous * (actions + 1)
    core, head = getattr(nn, cell.upper())(width, UNITS), nn.Linear(UNITS, actions)
    seen = {"dtype": "int64", "one_hot": states} if states else {"dtype": "float32"}
    network = Network(
        observation=Observation(shape=space.shape, **seen),
        actions=actions,
        torso=(Layer(units=UNITS, activation="none", cell=cell, takes_previous=previous),),
        q_stream=(Layer(units=actions, activation="none"),),
    )
    with torch.no_grad():
        head.bias.zero_()
        for weight in core.parameters():
            weight.mul_(4)
    tensors = {f"q_stream.0.{name}": one for name, one in head.state_dict().items()}
    for name, one in core.state_dict().items():
        tensors[f"torso.0.{name.removesuffix('_l0').removesuffix('_ih')}"] = one
    weights = Weights(network, {name: one.numpy() for name, one in tensors.items()})

    @torch.no_grad()
    def step(observation, action, reward, hidden):
        x = np.eye(states)[observation] if states else observation
        x = [*x, *np.eye(actions)[action], reward] if previous else x
        y, hidden = core(torch.tensor(x, dtype=torch.float32)[None], hidden)
        return head(y)[0].numpy(), hidden

    return save_checkpoint(folder / f"{cell}.pt", weights, env), step


@pytest.mark.parametrize(
    ("cell", "env", "previous"),
    [
        ("lstm", "CartPole-v1", False),
        ("gru", "Acrobot-v1", True),
        ("lstm", "CliffWalking-v1", True),
    ],
)
def test_q_along_each_episode_is_that_of_a_plain_loop(tmp_path, warm, cell, env, previous):
    """CliffWalking shows the same observation again, with another Q."""
    path, step = recurrent_checkpoint(tmp_path, cell, env, previous)
    options = EvaluateOptions(max_steps=40, epsilon=0.2)
    for episode in list(episodes(prepare(path, options, *warm), range(70)))[::23]:
        game, hidden, action, reward = gym.make(env), None, 0, 0.0
        observation, _ = game.reset(seed=episode.seed)
        for stored, executed in zip(episode.q, episode.actions, strict=True):
            q, hidden = step(observation, action, reward, hidden)
            np.testing.assert_allclose(stored, q, atol=1e-4)
            observation, reward, *_ = game.step(action := int(executed))


def test_memory_never_leaks_between_episodes_at_any_worker_count(tmp_path, db):
    path, options = recurrent_checkpoint(tmp_path, "lstm")[0], {"episodes": 150, "device": "cpu"}
    one = play(path, db, workers=1, **options)
    assert_identical(one, play(path, db, None, CPU_PROVIDER, workers=3, **options))
    assert_identical(one[99:100], play(path, db, episodes=1, seed=99, device="cpu"))


def test_parity_states_gap_verify_and_figure(tmp_path, db):
    path, _ = recurrent_checkpoint(tmp_path, "gru", previous=True)
    run = evalsvc.evaluate(path, episodes=4, db=db, diagnostics=True, workers=1)
    assert run.model.recurrent and run.parity.max_abs_error < 1e-5
    assert run.parity.states > run.episodes[0].steps
    states = Store(db).states(run.run_id)
    taken = states["q"][np.arange(run.steps), states["action"]]
    left = np.concatenate([np.arange(one.steps, 0, -1) for one in run.episodes])
    assert run.gap.mean == pytest.approx(np.mean(taken - (1 - 0.99**left) / 0.01))
    checks = evalsvc.verify(run.run_id, db=db, workers=1).checks
    assert {check.status for check in checks} == {"ok"}
    assert "the model gives the stored Q" in checks[-1].detail
    belief = plot(run.run_id, tmp_path / "state.png", db=db, step=5, saliency=True)
    assert belief.q == tuple(states["q"][5].tolist())
    assert (tmp_path / "state.png").stat().st_size > 10_000
