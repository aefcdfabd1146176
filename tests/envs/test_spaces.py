"""Observations of several parts, against Gymnasium's flattening and SB3's own policies."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import evalsvc
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.spec.options import EvaluateOptions
from tests.envs.shops import Sampled

BOX = spaces.Box(-3, 3, (2,))
NESTED = spaces.Dict(
    z=spaces.Tuple([spaces.Discrete(3, start=-1), BOX]),
    a=spaces.Dict(codes=spaces.MultiDiscrete([2, 4], start=[5, 0]), bits=spaces.MultiBinary(3)),
)


def played(source, warm, space, **options):
    """The stored run's first episode, with the observations that a plain loop sees on it."""
    settings = EvaluateOptions(env_factory=lambda: Sampled(space), episodes=2, **options)
    prepared = prepare(source, settings, *warm)
    record(prepared, settings.seeds, warm[0])
    [episode], env = episodes(prepared, [0]), Sampled(space)
    return episode, [env.reset(seed=0)[0], *(env.step(one)[0] for one in episode.actions[:-1])]


def flat(space, observations):
    return torch.tensor(np.array([spaces.flatten(space, one) for one in observations])).float()


@pytest.mark.parametrize(
    "space",
    [NESTED, spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.Discrete(4, start=-2), NESTED["z"]],
    ids=str,
)
@pytest.mark.parametrize("live", [False, True])
def test_a_network_sees_what_gymnasium_flattens(space, live, warm, tmp_path):
    network = nn.Sequential(nn.Linear(spaces.flatdim(space), 8), nn.ReLU(), nn.Linear(8, 3))
    torch.save(network.state_dict(), tmp_path / "a.pt")
    episode, seen = played(network if live else tmp_path / "a.pt", warm, space, assume="standard")
    np.testing.assert_allclose(episode.q, network(flat(space, seen)).detach(), atol=1e-5)


class TakesNested(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.box = nn.Embedding(7, 3), nn.Linear(2, 3)

    def forward(self, x):
        return self.codes(x["a"]["codes"]).sum(1) + self.box(x["z"][1]) * x["z"][0][:, None]


def test_a_module_may_take_the_observation_nested(warm):
    episode, seen = played(module := TakesNested(), warm, NESTED)
    expected = module(torch.utils.data.default_collate(seen)).detach()
    np.testing.assert_allclose(episode.q, expected, atol=1e-5)


def test_a_table_may_have_rows_below_the_first_state(warm, tmp_path):
    np.save(tmp_path / "q.npy", table := np.random.default_rng(0).random((6, 3), np.float32))
    episode, seen = played(tmp_path / "q.npy", warm, spaces.Discrete(4, start=2), assume="standard")
    np.testing.assert_allclose(episode.q, table[seen])


def test_a_mask_in_the_observation_binds_the_choice_the_value_and_the_td_error(warm, tmp_path):
    space = spaces.Dict(state=BOX, action_mask=spaces.MultiBinary(3))
    network = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 3))
    torch.save(network.state_dict(), tmp_path / "a.pt")
    facts = {"assume": "standard", "gamma": 0.5, "reward_clip": False, "action_mask": True}
    episode, seen = played(tmp_path / "a.pt", warm, space, **facts)
    q = network(torch.tensor(np.array([one["state"] for one in seen]))).detach().numpy()
    q = np.ma.array(q, mask=[one["action_mask"] == 0 for one in seen])
    rows = warm[0].states(warm[0].run("latest").run_id, 0)
    assert q.mask.any()
    assert (rows["mask"] == ~q.mask).all()
    assert episode.actions.tolist() == q.argmax(axis=1).tolist()
    np.testing.assert_allclose(rows["value"], q.mean(axis=1), atol=1e-5)
    td_errors = 1 + 0.5 * q.max(axis=1)[1:] - q.max(axis=1)[:-1]
    np.testing.assert_allclose(rows["td_error"][:-1], td_errors, atol=1e-5)


@pytest.mark.parametrize(("algorithm", "normalised"), [(DQN, False), (PPO, False), (DQN, True)])
def test_sb3s_multi_input_policy(algorithm, normalised, warm, tmp_path):
    space = spaces.Dict(
        view=spaces.Box(0, 255, (36, 40, 3), np.uint8),
        box=BOX,
        code=spaces.Discrete(3),
        codes=spaces.MultiDiscrete([2, 3]),
        bits=spaces.MultiBinary(2),
    )
    env, shown = DummyVecEnv([lambda: Sampled(space)]), lambda one: one
    if normalised:
        env = VecNormalize(env, norm_obs_keys=["box"], norm_reward=False, clip_obs=1)
        env.obs_rms["box"].mean += 0.5
        env.save(tmp_path / "vecnormalize.pkl")
        shown = env.normalize_obs
    size = {"buffer_size": 1} if algorithm is DQN else {"n_steps": 2, "batch_size": 2}
    model = algorithm("MultiInputPolicy", env, seed=0, **size)
    model.save(tmp_path / "a.zip")
    episode, seen = played(tmp_path / "a.zip", warm, space)
    for step, observation in enumerate(seen):
        tensors = model.policy.obs_to_tensor(shown(observation))[0]
        ours, theirs = (
            (episode.q[step], model.q_net(tensors))
            if algorithm is DQN
            else (episode.value[step], model.policy.predict_values(tensors))
        )
        np.testing.assert_allclose(ours, theirs.detach().squeeze(), atol=1e-5)
        assert episode.actions[step] == model.predict(shown(observation), deterministic=True)[0]
    flattened = EvaluateOptions(env_factory=lambda: gym.wrappers.FlattenObservation(Sampled(space)))
    with pytest.raises(evalsvc.BadInput, match="takes a Dict observation"):
        prepare(tmp_path / "a.zip", flattened, *warm)


@pytest.mark.parametrize(
    "named", [{"env": "ALE/Pong-ram-v5"}, {"env": "ALE/Pong-v5", "env_kwargs": {"obs_type": "ram"}}]
)
def test_ataris_ram(named, warm):
    options = EvaluateOptions(**named, max_steps=5, assume="standard")
    [episode] = episodes(prepare(module := nn.Linear(128, 6), options, *warm), [3])
    env = gym.make("ALE/Pong-v5", obs_type="ram")
    seen = [env.reset(seed=3)[0], *(env.step(action)[0] for action in episode.actions[:-1])]
    expected = module(torch.tensor(np.array(seen)).float()).detach()
    np.testing.assert_allclose(episode.q, expected, atol=1e-3)


def test_a_small_grid_of_codes_is_not_taken_for_pixels(warm, tmp_path):
    space = spaces.Box(0, 9, (3, 5, 5), np.uint8)
    network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
    torch.save(network.state_dict(), path := tmp_path / "a.pt")
    (spec := tmp_path / "spec.toml").write_text("strides = 1")
    with pytest.raises(evalsvc.BadInput, match="may be codes"):
        played(path, warm, space, assume="standard", spec=spec)
    spec.write_text('strides = 1\nscaling = "none"')
    episode, seen = played(path, warm, space, assume="standard", spec=spec)
    expected = network(torch.tensor(np.array(seen)).float()).detach()
    np.testing.assert_allclose(episode.q, expected, atol=1e-5)


def test_continuous_actions_are_refused_with_the_argument_that_helps(warm):
    class Lever(Sampled):
        action_space = BOX

        def __init__(self, continuous=True):
            super().__init__(BOX)

    with pytest.raises(evalsvc.BadInput, match="--env-kwarg continuous=false"):
        prepare(nn.Linear(2, 3), EvaluateOptions(env_factory=Lever), *warm)
