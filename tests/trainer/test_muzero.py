"""MuZero's targets and loss by hand, and its runs through the evaluator."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from evalsvc_trainer.muzero.loss import Targets, two_hot, unrolled_loss
from evalsvc_trainer.muzero.method import muzero_method
from evalsvc_trainer.muzero.replay import PLAYED, TERMINAL, GameReplay
from evalsvc_trainer.plan import make_plan
from evalsvc_trainer.study.file import read_study
from evalsvc_trainer.training import train

import evalsvc
from evalsvc.networks.muzero import MuZeroModule
from evalsvc.spec.network import Observation
from tests.trainer.test_resume import NEEDS_CUDA, hashes, learning_curve, stop_after

SMALL = {"env": "CartPole-v1", "algo": "muzero", "steps": 120, "checkpoints": 2, "warmup": 40}
SMALL |= {"hidden": (12,), "latent": 6, "batch_size": 8, "games": 3, "round_steps": 16}
SMALL |= {"simulations": 4, "reanalyse": 1}
ATARI = {"env": "ALE/Breakout-v5", "torso": "small", "max_steps": 20, "support": 5}


def test_a_value_is_split_as_in_the_worked_example():
    masses = two_hot(torch.tensor([10.0, -1e9]), 4)
    np.testing.assert_allclose(masses[0], [0] * 6 + [0.673375, 0.326625, 0], atol=1e-6)
    assert masses[1].tolist() == [1] + [0] * 8


def filled(terminated):
    """A ring of 8 that has wrapped: an episode that paid 1, 2, 4, then one step that paid 64."""
    replay = GameReplay(16, 2, Observation(shape=(), dtype="int64"), 3)
    replay.newest[1] += 6
    for state, reward in enumerate([1, 2, 4, None, 64]):
        replay.describe(1, observation=state)
        if reward:
            replay.describe(1, outcome=PLAYED, reward=reward, action=2)
        elif terminated:
            replay.describe(1, outcome=TERMINAL)
        replay.move_on(1)
    replay.describe(1, observation=5)
    return replay


@pytest.mark.parametrize("terminated", [True, False])
def test_a_stretch_never_crosses_an_episodes_end(terminated):
    replay = filled(terminated)
    seen = replay.columns["observation"]
    starts = replay.played()[np.argsort(seen[replay.played()])]
    assert seen[starts].tolist() == [0, 1, 2, 4]  # an episode's first step too
    found = replay.stretches(starts, 4, 2, 0.5, np.random.default_rng(0))
    assert found.rewards[0].tolist() == [1, 2, 4, 0]
    assert found.returns[0].tolist() == [2, 4, 4, 0, 0]
    assert seen[found.bootstraps[0]].tolist() == [2, 3, 3, 3, 3]
    assert found.discounts[0, :4].tolist() == (
        [0.25, 0, 0, 0] if terminated else [0.25, 0.25, 0.5, 1]
    )
    assert found.played[0].tolist() == [True] * 3 + [False] * 2
    assert found.known[0].tolist() == [True] * 4 + [terminated]
    # The episode still in play is bootstrapped from its newest state.
    assert (found.returns[3, 0], seen[found.bootstraps[3, 0]], found.discounts[3, 0]) == (
        64,
        5,
        0.5,
    )
    assert found.known[3].tolist() == [True] * 2 + [False] * 3


def test_the_loss_and_its_gradient_are_those_of_a_plain_unroll():
    plan = make_plan(SMALL)
    torch.manual_seed(0)
    module = MuZeroModule(plan.settings.network(plan.info.observation, 2))
    observations, actions = torch.randn(4, 4), torch.randint(2, (4, 3))
    targets = Targets(
        rewards=torch.randn(4, 3),
        values=torch.randn(4, 4) * 9,
        known=torch.ones(4, 4).tril(),
        policies=torch.rand(4, 4, 2),
        latents=None,
        real=torch.ones(4, 3),
    )

    def entropy(logits, numbers):
        return torch.nn.functional.cross_entropy(logits, two_hot(numbers, 30), reduction="none")

    latent, expected = module.represent(observations), 0
    for step in range(4):
        known, total = targets.known[:, step], 0
        if step:
            latent, reward = module.advance(latent, actions[:, step - 1])
            latent.register_hook(lambda gradient: gradient / 2)
            total = entropy(reward, targets.rewards[:, step - 1]) * known
        policy, value = module.heads(latent)
        total = total - (targets.policies[:, step] * policy.log_softmax(1)).sum(1)
        total = total + 0.25 * entropy(value, targets.values[:, step]) * known
        expected = expected + total.mean() / (3 if step else 1)
    found = unrolled_loss(module, observations, actions, targets, 0.25, 0)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, list(module.parameters())) for loss in (found, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("reanalyse", [0, 8])
def test_reanalysis_alone_changes_stored_policies(reanalyse):
    plan = make_plan(SMALL | {"reanalyse": reanalyse})
    with muzero_method(plan.settings, plan.protocol, plan.info, "cpu") as method:
        step = 0
        while step < 120:
            step = method.play_round(step, 120).end
        assert (method.replay.columns["policy"][0] == 0.5).all() == (not reanalyse)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"search": "puct", "reanalyse": 0, "env": "Taxi-v4", "action_mask": True},
        ATARI,
        pytest.param(ATARI | {"device": "cuda"}, marks=NEEDS_CUDA),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path, db):
    settings = SMALL | settings | {"db": db}
    unbroken = train(tmp_path / "a", **settings)
    train(tmp_path / "b", **settings, watch=stop_after(20))
    train(tmp_path / "b", **settings, resume=True, watch=stop_after(70))
    resumed = train(tmp_path / "b", **settings, resume=True)
    assert (resumed.resumed_from_step, resumed.updates > 0) == (80, True)
    assert hashes(resumed) == hashes(unbroken)
    assert learning_curve(resumed) == learning_curve(unbroken)


@pytest.mark.parametrize("settings", [{}, ATARI])
def test_a_checkpoint_is_evaluated_and_verified_with_no_flags(settings, tmp_path, db):
    path = Path(train(tmp_path / "run", **SMALL | settings, db=db).checkpoints[-1].path)
    assert torch.load(path, weights_only=True)["format_version"] == 2
    run = evalsvc.evaluate(path, episodes=2, workers=1, db=db)
    assert (run.protocol.simulations, run.model.search.rule) == (4, "gumbel")
    assert run.model.search.margin == 0.1 and run.parity.max_abs_error < 1e-3
    checks = evalsvc.verify(run.run_id, db=db, workers=1).checks
    assert {check.status for check in checks} == {"ok"}, checks


def test_a_study_plays_one_run_with_search_and_without(tmp_path):
    (file := tmp_path / "study.toml").write_text(
        'envs = ["CartPole-v1"]\nseeds = [1]\nsteps = 100\nalgos = ["muzero", "dqn"]\n'
        'variants.head = { algo = "muzero", evaluate.simulations = 0 }'
    )
    searching, dqn, head = cells = read_study(file, tmp_path).cells
    assert [cell.protocol.simulations for cell in cells] == [16, None, 0]
    assert searching.folder == head.folder != dqn.folder


def test_no_default_depends_on_a_tasks_name(monkeypatch):
    monkeypatch.setitem(gym.registry, "Pole-v0", replace(gym.spec("CartPole-v1"), id="Pole-v0"))
    first, *others = (
        make_plan({"env": env, "algo": "muzero", "steps": 5000}).settings.model_dump(
            exclude={"env"}
        )
        for env in ("CartPole-v1", "Pole-v0", "Acrobot-v1")
    )
    assert others == [first] * 2


def test_without_reanalysis_a_searched_state_bootstraps_from_its_search():
    plan = make_plan(SMALL | {"reanalyse": 0})
    with muzero_method(plan.settings, plan.protocol, plan.info, "cpu") as method:
        method.play_round(0, 120)
        method._target.value[-1].bias[-1] = 99  # the top of the support
        method.replay.columns["value"][1] = 7
        [[at_random, searched]] = method._values(np.array([[0, 1]])).tolist()
    assert at_random > 900 and searched == 7


def test_only_allowed_actions_are_played_or_learned():
    plan = make_plan(SMALL | {"env": "Taxi-v4", "action_mask": True, "max_steps": 15})
    with muzero_method(plan.settings, plan.protocol, plan.info, "cpu") as method:
        step = 0
        while step < 120:
            step = method.play_round(step, 120).end
    taxi, columns = gym.make("Taxi-v4").unwrapped, method.replay.columns
    for slot in method.replay.played():
        allowed = taxi.action_mask(columns["observation"][slot]) == 1
        assert allowed[columns["action"][slot]] and not columns["policy"][slot, ~allowed].any()


def test_a_setting_of_q_learning_is_refused():
    with pytest.raises(evalsvc.BadInput, match="epsilon_end belongs to Q-learning"):
        make_plan(SMALL | {"epsilon_end": 0.2})


@pytest.mark.long
def test_it_learns_cartpole(tmp_path, db):
    run = train(tmp_path, env="CartPole-v1", algo="muzero", steps=20_000, db=db)
    assert evalsvc.evaluate(run.checkpoints[-1].path, db=db).score.mean >= 475
