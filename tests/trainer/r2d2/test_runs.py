"""Whole runs of the recurrent agents: resumed, refused, and read by the evaluator."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from evalsvc_trainer.plan import make_plan

import evalsvc
from evalsvc.agents.ngu import NO_EMBEDDINGS, episodic_reward, visit
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.evaluation.sources import reading_for
from evalsvc.networks.recurrent import NguModule
from evalsvc.report.wording import prediction_name
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.errors import BadInput
from tests.support import ROOT

ATARI = {"env": "ALE/Breakout-v5", "torso": "small", "games": 2, "batch_size": 2, "max_steps": 30}
ATARI |= {"steps": 100, "serve": "fire", "life_loss_terminal": True, "threads": 1}
NEEDS_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="this build of torch has no CUDA"),
]


def evaluate(warm, training, **options):
    options = EvaluateOptions(**{"episodes": 2} | options)
    prepared = prepare(training.checkpoints[-1].path, options, *warm)
    run = record(prepared, options.seeds, warm[0])
    return run, warm[0].states(run.run_id), prepared.agent.body


@pytest.mark.parametrize(
    "settings",
    [
        {"replay_size": 30},
        {"algo": "agent57", "bandit_window": 2},
        pytest.param(ATARI | {"algo": "agent57", "device": "cuda"}, marks=NEEDS_CUDA),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(quick_train, short, settings):
    settings = short | settings
    unbroken = quick_train(**settings)
    run = quick_train(**settings, watch=lambda history, _: history.step >= 20)
    quick_train(run.out, **settings, resume=True, watch=lambda history, _: history.step >= 70)
    resumed = quick_train(run.out, **settings, resume=True)
    assert (resumed.status, resumed.resumed_from_step) == ("finished", 80)
    assert [one.checkpoint_id for one in resumed.checkpoints] == [
        one.checkpoint_id for one in unbroken.checkpoints
    ]


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({}, 2),
        ({"recurrent": False, "value_rescaling": False, "prioritised": False, "double": False}, 1),
        ({"algo": "ngu", "rnd": False, "retrace": False, "stored_state": False, "burn_in": 0}, 2),
        ({"algo": "agent57", "episodic": False, "dueling": False, "env": "FrozenLake-v1"}, 2),
        ({"algo": "ngu", "env": "evalsvc/DeepSea-v0", "arms": 1}, 2),
        (ATARI | {"algo": "agent57"}, 2),
    ],
)
def test_each_part_is_trained_exported_and_played(quick_train, short, warm, settings, version):
    training = quick_train(**short | settings, checkpoints=1)
    run, _, _ = evaluate(warm, training)
    assert training.updates
    assert run.parity.max_abs_error < 1e-5 * max(1, run.parity.max_abs_q)
    assert run.checkpoint.parameters == training.parameters
    assert torch.load(training.checkpoints[-1].path)["format_version"] == version
    onnx.checker.check_model(onnx.load(warm[0].model_path(run.model.sha256)))


@pytest.mark.parametrize("algo", ["ngu", "agent57"])
def test_any_arm_plays_as_a_plain_loop_over_torch_does(quick_train, short, warm, algo):
    training = quick_train(**short | {"algo": algo, "gamma_end": 0.5, "beta": 0.3}, checkpoints=1)
    run, states, body = evaluate(warm, training, arm=7, episodes=3)
    assert (run.training.arm, run.training.beta, run.training.gamma) == (7, 0.3, 0.5)
    assert prediction_name(run) == "Q"
    rows = {name: column[states["episode"] == 2] for name, column in states.items()}

    module, frozen = NguModule.from_weights(body).requires_grad_(False), body.network.statistics
    env = gym.make(short["env"])
    observation, embeddings = env.reset(seed=2)[0], NO_EMBEDDINGS
    memory, action, reward, novelty = torch.zeros(1, body.network.memory_size), 0, 0.0, 0.0
    for step, played in enumerate(rows["action"]):
        seen = torch.tensor(observation)[None]
        inputs = {
            "observation": seen[None],
            "previous_action": torch.tensor([[action]]),
            "previous_reward": torch.tensor([[[reward]]]),
            "previous_intrinsic_reward": torch.tensor([[[novelty]]]),
            "arm": torch.tensor([[7]]),
        }
        outputs, memory = module.unroll(inputs, memory)
        action = int((outputs[0] + 0.3 * outputs[1:].sum(dim=0)).argmax())
        distances, embeddings = visit(embeddings, module.embedder(seen)[0].numpy())
        alpha = 1 + (module.rnd_error(seen).item() - frozen.error_mean) / frozen.error_std
        novelty = episodic_reward(distances / frozen.mean_distance) * min(max(alpha, 1), 5)
        novelty *= body.network.intrinsic_scale
        assert (played, rows["intrinsic_reward"][step]) == (action, pytest.approx(novelty, 1e-2))
        observation, reward, *_ = env.step(action)

    # Agent57's Q is of the game's reward alone. NGU's includes the intrinsic reward.
    assert ("intrinsic_q" in rows) == (algo == "agent57")
    rewards = rows["reward"] + (algo == "ngu") * 0.3 * rows["intrinsic_reward"]
    assert rows["mc_return"][0] == pytest.approx(rewards @ 0.5 ** np.arange(len(rewards)))

    own, _, _ = evaluate(warm, training)
    assert own.training.gamma == body.network.arms[own.training.arm].gamma
    with pytest.raises(BadInput, match="arms are 0 to 7"):
        evaluate(warm, training, arm=8)


def test_a_packed_observation_and_a_mask(quick_train, short, db, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    robot = {"env": "warehouse:Warehouse-v0", "action_mask": True, "algo": "agent57"}
    training = quick_train(**short | robot, checkpoints=1)  # a forbidden action would raise
    options = {"db": db, "episodes": 1, "env": robot["env"], "arm": 7}
    run = evalsvc.evaluate(training.checkpoints[-1].path, **options)
    assert run.protocol.action_mask
    assert run.parity.max_abs_error < 1e-5


def test_compare_and_verify_follow_the_arm(quick_train, short, warm):
    training = quick_train(**short | {"algo": "ngu"}, checkpoints=1)
    path, options = Path(training.checkpoints[-1].path), EvaluateOptions(arm=7)
    assert reading_for(path, options, None).arm == 7
    assert reading_for(ROOT / "examples/cartpole.pt", options, None).arm is None
    run = evaluate(warm, training, arm=7)[0]
    assert {one.status for one in evalsvc.verify(run.run_id, db=warm[0].db).checks} == {"ok"}


def test_only_a_family_has_arms(quick_train, warm):
    with pytest.raises(BadInput, match="no arm to choose"):
        evaluate(warm, quick_train(), arm=0)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"noisy": True}, "belongs to the DQN family"),
        ({"burn_in": 5}, "at least burn_in"),
        ({"warmup": 23}, "which is 24"),
        ({"hidden": 8}, "two layers"),
        ({"bandit": True}, "need episodic=true or rnd=true"),
        ({"algo": "ngu", "recurrent": False}, "need recurrent=true"),
    ],
)
def test_parts_that_do_not_fit_are_refused(tiny, short, settings, reason):
    with pytest.raises(BadInput, match=reason):
        make_plan(tiny | short | settings)


@pytest.mark.parametrize("algo", ["r2d2", "ngu", "agent57"])
def test_a_short_run_on_atari_learns_with_convolutions(algo):
    settings = make_plan({"env": "ALE/Pong-v5", "algo": algo, "steps": 6000}).settings
    assert (settings.torso, settings.updates_by(6000) > 0) == ("nature", True)


@pytest.mark.parametrize("algo", ["r2d2", "ngu", "agent57"])
def test_no_preset_depends_on_a_name(algo):
    envs = ("CartPole-v1", "evalsvc/DeepSea-v0", "evalsvc/CartPoleNoVelocity-v0")
    plans = [make_plan({"env": env, "algo": algo, "steps": 1000}) for env in envs]
    assert len({plan.settings.model_dump_json(exclude={"env"}) for plan in plans}) == 1
