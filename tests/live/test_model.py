import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

import evalsvc
from evalsvc.api.notebook.evaluated_run import EvaluatedRun
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.export.model import ExportedModel
from evalsvc.live.model import from_live_objects
from evalsvc.live.predictor import Predictor
from evalsvc.spec.options import EvaluateOptions
from tests.live.support import scores_by_sb3

contrib = pytest.importorskip("sb3_contrib")
QRDQN, RecurrentPPO = contrib.QRDQN, contrib.RecurrentPPO


def seen_as(change=None, space=None):
    def make():
        env = gym.make("CartPole-v1", max_episode_steps=25)
        return gym.wrappers.TransformObservation(env, change, space) if change else env

    return make


PLAIN = seen_as()
DICT = seen_as(
    lambda x: {"rest": x[:3], "spin": int(x[3] > 0)},
    spaces.Dict(rest=spaces.Box(-9, 9, (3,)), spin=spaces.Discrete(2)),
)
INDEX = seen_as(lambda x: int(x[2] > 0) + 2 * int(x[3] > 0), spaces.Discrete(4))
IMAGE = seen_as(
    lambda x: np.resize((128 + 60 * x).clip(0, 255), (6, 5, 3)).astype(np.uint8),
    spaces.Box(0, 255, (6, 5, 3), np.uint8),
)


class Sine(BaseFeaturesExtractor):
    """Its weights look like those of a plain layer."""

    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = torch.nn.Linear(spaces.flatdim(space), 8)

    def forward(self, seen):
        parts = seen.values() if isinstance(seen, dict) else [seen]
        return torch.sin(3 * self.layer(torch.cat([part.flatten(1) for part in parts], 1)))


OWN = {"features_extractor_class": Sine}
KINDS = {
    "dqn, normalised": (DQN, PLAIN, {}, {"norm_reward": False}),
    "ppo on a dict, normalised": (PPO, DICT, {}, {"norm_obs_keys": ["rest"]}),
    "recurrent": (RecurrentPPO, PLAIN, {"lstm_hidden_size": 8}, None),
    "own extractor, normalised": (PPO, PLAIN, OWN, {}),
    "own extractor of a dict": (PPO, DICT, OWN, None),
    "own extractor of an image": (DQN, IMAGE, OWN, None),
    "own extractor of an index": (QRDQN, INDEX, OWN | {"n_quantiles": 3}, None),
    "rare activation": (A2C, PLAIN, {"activation_fn": torch.nn.Softplus}, None),
}


def state_of(model):
    weights = [tensor.tolist() for tensor in model.policy.state_dict().values()]
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    return weights, generators, [part.training for part in model.policy.modules()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_live_model_plays_as_sb3_plays_it_and_is_left_alone(kind, warm, tmp_path):
    algorithm, make, settings, normalised = KINDS[kind]
    env = make_vec_env(make, monitor_dir=str(tmp_path))
    env = env if normalised is None else VecNormalize(env, **normalised)
    sizes = {"buffer_size": 64} if algorithm in (DQN, QRDQN) else {"n_steps": 64}
    sizes |= {"n_epochs": 1} if algorithm in (PPO, RecurrentPPO) else {}
    policy = "MultiInputPolicy" if make is DICT else next(iter(algorithm.policy_aliases))
    model = algorithm(policy, env, seed=1, policy_kwargs={"net_arch": [8], **settings}, **sizes)
    model.learn(64).policy.set_training_mode(True)
    before, (store, pool) = state_of(model), warm

    source, options = from_live_objects(model, {})
    prepared = prepare(source, EvaluateOptions(**options), store, pool)
    run = EvaluatedRun.of(record(prepared, range(3), store), store.db, options["env_factory"])
    states = run.states_df(observations=True, episodes=0)
    exported = ExportedModel(prepared.rollout.model.read_bytes())
    agent = Predictor(prepared.agent, prepared.protocol, prepared.env, exported)
    outputs = agent.predict(states.observation, sequence=True)

    assert state_of(model) == before
    assert run.checkpoint.train_steps == 64
    assert [episode.score for episode in run.episodes] == scores_by_sb3(model, make(), 3)
    assert outputs["action"].tolist() == states.action.tolist()
    np.testing.assert_equal(first := states.observation[0], make().reset(seed=0)[0])
    if algorithm is not RecurrentPPO:
        seen = model.policy.obs_to_tensor(first if normalised is None else env.normalize_obs(first))
        name, ask = {
            DQN: ("q", lambda x: model.q_net(x)),
            QRDQN: ("q", lambda x: model.quantile_net(x).mean(1)),
        }.get(algorithm, ("policy", lambda x: model.policy.get_distribution(x).distribution.probs))
        np.testing.assert_allclose(outputs[name][0], ask(seen[0])[0].detach(), atol=1e-5)


def test_code_that_a_trace_would_misread_is_refused():
    class Branching(Sine):
        def forward(self, seen):
            return super().forward(seen if seen.abs().max() < 1 else -seen)

    model = DQN("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": Branching})
    with pytest.raises(evalsvc.BadInput, match="branches on the observation"):
        evalsvc.load(model)
    with pytest.raises(evalsvc.BadInput, match="Give the model"):
        evalsvc.load(model.policy, env="CartPole-v1")


def test_a_predict_of_ones_own_is_refused():
    class Contrary(DQN.policy_aliases["MlpPolicy"]):
        def _predict(self, obs, deterministic=True):
            return self.q_net(obs).argmin(dim=1)

    with pytest.raises(evalsvc.BadInput, match="a predict of your own"):
        evalsvc.load(DQN(Contrary, "CartPole-v1", buffer_size=8))


def test_the_statistics_of_the_given_env_are_used_or_refused(tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    env.obs_rms.mean += 3
    PPO("MlpPolicy", env, seed=0).save(tmp_path / "ppo.zip")
    model, seen = PPO.load(tmp_path / "ppo.zip"), np.ones((1, 4), np.float32)
    wanted = model.policy.get_distribution(torch.tensor(env.normalize_obs(seen))).distribution.probs
    found = evalsvc.load(model, env=env).predict(seen)["policy"]
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-6)
    for other in (torch.nn.Linear(4, 2), lambda _: 0):
        with pytest.raises(evalsvc.BadInput, match="VecNormalize only for a live SB3 model"):
            evalsvc.load(other, env=env)


def test_q_in_normalised_rewards_has_no_gap_even_with_a_gamma(warm):
    model = DQN("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1")), buffer_size=8)
    source, options = from_live_objects(model, {"gamma": 0.9, "max_steps": 60})
    gap = record(prepare(source, EvaluateOptions(**options), *warm), range(2), warm[0]).gap
    assert gap.mean is None and "normalised rewards" in gap.null_reason


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, OWN])
def test_a_model_on_the_gpu_stays_there(settings):
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, policy_kwargs=settings, device="cuda")
    before = state_of(model.learn(64)), torch.cuda.get_rng_state().tolist()
    policy = evalsvc.load(model).predict([0, 0, 0.1, 0])["policy"]
    assert (state_of(model), torch.cuda.get_rng_state().tolist()) == before
    theirs = model.policy.get_distribution(torch.tensor([[0, 0, 0.1, 0]], device="cuda"))
    np.testing.assert_allclose(policy, theirs.distribution.probs[0].detach().cpu(), atol=1e-4)
