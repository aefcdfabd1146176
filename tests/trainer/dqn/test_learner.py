"""The flat, fused update against torch's own modules and optimizer."""

import numpy as np
import pytest
import torch
from evalsvc_trainer.dqn.architecture import describe_network
from evalsvc_trainer.dqn.hardware import tuned_torch
from evalsvc_trainer.dqn.learner import Learner
from evalsvc_trainer.dqn.replay import Transitions
from evalsvc_trainer.plan import make_plan
from evalsvc_trainer.presets import DEEP_ALGORITHMS
from torch.nn import functional as F

from evalsvc.networks.q_network import QNetwork
from evalsvc.spec.network import Observation

PIXELS = Observation(shape=(4, 36, 36), dtype="uint8")
SIZE = 6


def learner_for(algo, dtype=torch.float32, device="cpu", **changes):
    stated = {"env": "ALE/Pong-v5", "algo": algo, "steps": 10, "hidden": 16} | changes
    settings = make_plan(stated).settings
    learner = Learner(settings, describe_network(settings, PIXELS, 3), torch.device(device), dtype)
    learner.learning_rate.fill_(1e-2)
    return learner


def random_transitions(rng, rows=SIZE):
    before, after = torch.from_numpy(rng.integers(256, size=(2, rows, *PIXELS.shape), dtype="u1"))
    reward, discount = rng.normal(0, 2, rows), rng.choice([0, 0.9], rows)
    return Transitions(
        before, rng.integers(3, size=rows), reward.astype("f4"), discount.astype("f4"), after
    )


@pytest.mark.parametrize("algo", ["dqn", "dueling-double"])
def test_updates_equal_a_textbook_loop(algo):
    learner, rng = learner_for(algo, max_grad_norm=0.1), np.random.default_rng(0)
    online, target = (QNetwork.from_weights(learner.weights()) for _ in range(2))
    optimizer = torch.optim.Adam(online.parameters(), 1e-2, eps=learner.settings.adam_epsilon)
    rows = torch.arange(SIZE)
    for _ in range(5):
        data, weights = random_transitions(rng), rng.random((1, SIZE))
        outcome = learner.update(learner.batch(data, weights, rng))

        with torch.no_grad():
            best = (online if "double" in algo else target)(data.next_observation).argmax(1)
            later = target(data.next_observation)[rows, best]
            wanted = torch.tensor(data.reward) + torch.tensor(data.discount) * later
        q = online(data.observation)[rows, data.action]
        loss = (F.huber_loss(q, wanted, reduction="none") * torch.tensor(weights[0])).mean()
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(online.parameters(), 0.1) > 0.1
        optimizer.step()
        assert outcome.loss.item() == pytest.approx(loss.item(), rel=1e-4)
        np.testing.assert_allclose(outcome.error[0], (q - wanted).abs().detach(), atol=1e-4)
    for name, array in online.to_weights().arrays.items():
        np.testing.assert_allclose(learner.weights().arrays[name], array, atol=1e-4)


@pytest.mark.parametrize(
    ("algo", "changes"),
    [("dqn", {}), ("rainbow", {"backbone": "separate"}), ("iqn", {"torso": "small"})],
)
def test_bf16_follows_the_fp32_gradient_and_moves_every_weight(algo, changes):
    moments = []
    for dtype in (torch.float32, torch.bfloat16):
        learner, rng = learner_for(algo, dtype, **changes), np.random.default_rng(0)
        before = learner.weights().arrays
        outcome = learner.update(learner.batch(random_transitions(rng), np.ones((1, SIZE)), rng))
        moments.append(learner.state()["mean"])
        assert outcome.taken.dtype == torch.float32
        assert all(
            (array != before[name]).any() for name, array in learner.weights().arrays.items()
        )
    assert F.cosine_similarity(*moments, dim=0) > 0.99 and not torch.equal(*moments)


@pytest.mark.parametrize(
    ("algo", "torso", "parameters"),
    [
        ("dqn", "nature", 1_686_180),
        ("dueling", "nature", 3_292_837),
        ("dqn", "small", 16 * 257 + 32 * 257 + 256 * (32 * 9 * 9 + 1) + 4 * 257),
        ("dqn", "data-efficient", 32 * 101 + 64 * 801 + 256 * (64 * 3 * 3 + 1) + 4 * 257),
    ],
)
def test_breakout_defaults(algo, torso, parameters):
    plan = make_plan({"env": "ALE/Breakout-v5", "algo": algo, "steps": 20_000, "torso": torso})
    settings = plan.settings
    assert describe_network(settings, plan.info.observation, 4).parameters == parameters
    assert (settings.batch_size, settings.train_every, settings.warmup) == (32, 4, 1000)
    assert settings.updates_by(20_000) == 4750


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this build of torch has no CUDA")
@pytest.mark.parametrize("algo", DEEP_ALGORITHMS)
def test_captured_updates_equal_eager_ones_bit_for_bit(algo, monkeypatch):
    """A resumed run makes eagerly some updates that an unbroken one replays from a graph."""
    graphed = learner_for(algo, device="cuda")
    monkeypatch.setattr("evalsvc_trainer.dqn.learner.graphed", lambda function, _: function)
    eager, rng = learner_for(algo, device="cuda"), np.random.default_rng(0)
    with tuned_torch(1):
        for count in (3, 3, 2, 3, 2, 2, 3):
            batch = eager.batch(random_transitions(rng, count * SIZE), np.ones((count, SIZE)), rng)
            torch.testing.assert_close(graphed.update(batch), eager.update(batch), rtol=0, atol=0)
    torch.testing.assert_close(graphed.state(), eager.state(), rtol=0, atol=0)
