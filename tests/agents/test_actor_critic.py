"""A policy and its critic all the way, against NumPy in a plain loop."""

import gymnasium as gym
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

import evalsvc
from evalsvc.api.plot import plot
from evalsvc.api.replay import replay
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.playback.charts import chart
from evalsvc.spec.network import Head
from evalsvc.spec.options import EvaluateOptions
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from tests.rollout.test_rollout import assert_identical, play
from tests.support import random_checkpoint, random_weights, save_checkpoint, small_network

SCALE = 7.0


def actor_critic(folder, env="CartPole-v1", critic=True, bias=0.0):
    """The file, and the same network as a function from an observation to logits and V."""
    head = Head(kind="policy", reward_scale=SCALE)
    weights = random_weights(small_network(env, dueling=critic, head=head, activation="tanh"))
    w, states = weights.arrays, weights.network.observation.one_hot
    w["q_stream.0.bias"] += bias

    def forward(observation):
        x = np.eye(states)[observation] if states else observation
        x = np.tanh(w["torso.0.weight"] @ x + w["torso.0.bias"])
        logits, value = (
            w[f"{s}.0.weight"] @ x + w[f"{s}.0.bias"] for s in ("q_stream", "value_stream")
        )
        return logits, SCALE * value[0]

    return save_checkpoint(folder / "ppo.pt", weights, env), forward


def test_a_mask_binds_even_where_all_allowed_probabilities_underflow(tmp_path, warm):
    path, forward = actor_critic(tmp_path, "Taxi-v4", bias=np.array([0, 0, 0, 0, 0, 200.0]))
    options = EvaluateOptions(max_steps=15, action_mask=True, sample=True)
    for episode in episodes(prepare(path, options, *warm), range(3)):
        game = gym.make("Taxi-v4")
        observation, info = game.reset(seed=episode.seed)
        for policy, value, action in zip(
            episode.policy, episode.value, episode.actions, strict=True
        ):
            logits, expected = forward(observation)
            masked = softmax(np.where(info["action_mask"], logits, -1e8))
            np.testing.assert_allclose([*policy, value], [*masked, expected], atol=1e-5)
            assert info["action_mask"][action]
            observation, *_, info = game.step(int(action))


def test_sampled_actions_follow_the_policy(tmp_path, warm):
    path, _ = actor_critic(tmp_path, "CliffWalking-v1", bias=np.array([1.0, 0, -1, 0]))
    prepared = prepare(path, EvaluateOptions(max_steps=1, sample=True), *warm)
    played = list(episodes(prepared, range(400)))  # all from the one start
    counts, policy = (
        np.bincount([one.actions[0] for one in played]),
        played[0].policy[0].astype(float),
    )
    assert chisquare(counts, 400 * policy / policy.sum()).pvalue > 0.01
    assert not prepared.deterministic


def test_a_sampled_episode_depends_on_its_seed_alone(tmp_path, db):
    path, options = actor_critic(tmp_path)[0], {"sample": True, "device": "cpu"}
    many = play(path, db, episodes=90, workers=2, **options)
    assert_identical(many[70:71], play(path, db, episodes=1, seed=70, **options))


@pytest.mark.parametrize(("critic", "sample"), [(True, True), (False, False)])
def test_parity_states_gap_verify_and_figures(tmp_path, db, critic, sample):
    path, _ = actor_critic(tmp_path, critic=critic)
    run = evalsvc.evaluate(path, episodes=3, db=db, workers=1, sample=sample)
    assert run.parity.max_abs_error < 1e-5 and run.parity.action_agreement == 1
    nulls = "SELECT count(q), count(advantage), count(policy), count(value) FROM states"
    assert Store(db).query(nulls).rows == [(0, 0, run.steps, critic * run.steps)]
    states = Store(db).states(run.run_id)
    if critic:
        left = np.concatenate([np.arange(one.steps, 0, -1) for one in run.episodes])
        assert run.gap.mean == pytest.approx(np.mean(states["value"] - (1 - 0.99**left) / 0.01))
        assert states["td_error"][0] == pytest.approx(1 + states["value"][:2] @ [-1, 0.99], 1e-5)
        assert all(chart(run.run_id, name, db=db) for name in ("returns", "gap"))
    else:
        assert run.gap.mean is None and "no critic" in run.gap.null_reason
    assert {check.status for check in evalsvc.verify(run.run_id, db=db, workers=1).checks} == {"ok"}
    belief = plot(run.run_id, tmp_path / "state.png", db=db, step=5, saliency=True)
    assert belief.policy == tuple(states["policy"][5].tolist()) and belief.q is None
    replay(run.run_id, tmp_path / "play.mp4", db=db)
    assert (tmp_path / "play.mp4").stat().st_size > 5000


def test_a_q_network_has_nothing_to_sample(tmp_path, warm):
    with pytest.raises(BadInput, match="--sample draws from a policy"):
        prepare(random_checkpoint(tmp_path / "q.pt"), EvaluateOptions(sample=True), *warm)
