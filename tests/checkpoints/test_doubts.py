"""Files that once ran without error under a wrong reading. Each is now read right or refused."""

import json
import shlex
import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn

from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.evaluation.record import record
from evalsvc.spec.options import EvaluateOptions
from tests.checkpoints.image_envs import Grid
from tests.checkpoints.kit import (
    CARTPOLE,
    PONG,
    SCREENS,
    STATES,
    assert_q,
    mlp,
    read,
    refusal,
    saved,
    small_convs,
    standard,
    write_spec,
)
from tests.checkpoints.test_peers import ATARI_WRAPPER, save_sb3, sb3_q, write_zoo
from tests.support import shared

X, LAKE, CELLS = torch.tensor(STATES), "FrozenLake-v1", np.arange(16)


@pytest.mark.parametrize(
    "beside",
    [
        {"normalizer": {"a": torch.ones(4), "n": torch.tensor(9.0)}},
        {"mu": np.ones(4), "sd": np.ones(4)},
        {"whitening": torch.eye(4)},
        {"bounds": [0.1, 0.2, 0.3, 0.4]},
        {"obs_norm": nn.BatchNorm1d(4, affine=False).state_dict()},
        {"obs_std": 2.5},
        {"args": {"normalize_obs": True}},
    ],
    ids=lambda beside: next(iter(beside)),
)
@pytest.mark.parametrize("own_module", [False, True])
def test_a_stored_scaler_is_never_passed_over(tmp_path, beside, own_module):
    net = mlp(4, 8, 2)
    path = saved(tmp_path, {"net": net.state_dict(), **beside})
    how = {"env": CARTPOLE} | ({"model": lambda: mlp(4, 8, 2)} if own_module else {})
    assert "offset and divisor" in refusal(read, path, {}, **how)
    assert_q(read(path, {"offset": 1}, **how), STATES, net(X - 1))


def test_records_of_training_are_no_scaler(tmp_path):
    net = mlp(4, 8, 2)
    records = {"scores": [1.0, 2.0, 3.0, 4.0], "last_obs": X[0], "reward_rms": {"var": X[0, :1]}}
    records |= {"rng_state": torch.get_rng_state(), "args": {"normalize_obs": False}}
    assert_q(standard(saved(tmp_path, {"net": net.state_dict(), **records})), STATES, net(X))


def test_another_copys_layers_are_no_scaler(tmp_path):
    def copy():
        return nn.ModuleDict({"fc": nn.Linear(4, 4), "norm": nn.LayerNorm(4), "q": nn.Linear(4, 2)})

    net = copy()
    path = saved(tmp_path, {"best": copy().state_dict(), "online": net.state_dict()})
    assert_q(standard(path), STATES, net.q(net.norm(net.fc(X)).relu()))


def test_a_norm_of_the_observation_is_not_given_to_a_later_layer_of_its_size(tmp_path):
    parts = {"bn": nn.BatchNorm1d(4), "fc1": nn.Linear(4, 8), "fc2": nn.Linear(8, 4)}
    net = nn.ModuleDict(parts | {"fc3": nn.Linear(4, 2)})
    assert "--model" in refusal(standard, saved(tmp_path, net.state_dict()))


def test_a_learned_scalar_is_not_a_counter(tmp_path):
    state = mlp(4, 8, 2).state_dict()
    assert "beta" in refusal(standard, saved(tmp_path, state | {"1.beta": torch.tensor(2.0)}))
    assert standard(saved(tmp_path, state | {"epsilon": torch.tensor(0.1)})).actions == 2


def test_a_module_must_have_a_place_for_every_vector(tmp_path):
    path = saved(tmp_path, mlp(4, 8, 2).state_dict() | {"shift": torch.ones(4)})
    assert "no place for shift" in refusal(read, path, env=CARTPOLE, model=lambda: mlp(4, 8, 2))


@pytest.mark.parametrize("where", ["text", "class", "module"])
def test_an_activation_that_the_file_names_is_not_taken_for_relu(tmp_path, where):
    net = nn.ModuleDict({"fc1": nn.Linear(4, 8), "fc2": nn.Linear(8, 2)})
    if where == "module":
        net["tanh"] = nn.Tanh()
    config = {"text": {"activation": "tanh"}, "class": {"act_fn": nn.Tanh}}.get(where)
    path = saved(tmp_path, {"net": net.state_dict(), "config": config})
    assert "its activation is tanh" in refusal(standard, path)
    assert_q(standard(path, activation="tanh"), STATES, net.fc2(net.fc1(X).tanh()))


def test_a_listed_module_with_no_weights_is_not_passed_over(tmp_path):
    net = nn.ModuleDict({"fc1": nn.Linear(4, 8), "fc2": nn.Linear(8, 2)})
    net["ln1"] = nn.LayerNorm(8, elementwise_affine=False)
    path = saved(tmp_path, net.state_dict())
    assert 'ignore = ["ln1"]' in refusal(standard, path)
    assert_q(standard(path, ignore="ln1"), STATES, net.fc2(net.fc1(X).relu()))


def test_an_activation_after_the_last_layer(tmp_path):
    net = mlp(4, 8, 2).append(nn.Tanh())
    path = saved(tmp_path, net.state_dict())
    assert_q(standard(path, output_activation="tanh"), STATES, net(X))


def test_an_unknown_module_after_the_last_layer_leaves_no_gap(tmp_path, warm):
    path, spec = saved(tmp_path, mlp(4, 8, 2).append(nn.Tanh()).state_dict()), tmp_path / "s.toml"
    options, runs = EvaluateOptions(env="CartPole-v1", spec=spec, gamma=0.5), []
    for text in ("", 'output_activation = "tanh"'):
        spec.write_text(text)
        runs.append(record(prepare(path, options, *warm), range(2), warm[0]))
    assert runs[0].score == runs[1].score and runs[1].gap.mean is not None
    assert runs[0].gap.mean is None and "output_activation" in runs[0].gap.null_reason


@pytest.mark.parametrize("width", [16, 5])
def test_an_embedding_is_no_dense_layer(tmp_path, width):
    net = nn.Sequential(nn.Embedding(16, width), *mlp(width, 8, 4))
    q = net(torch.tensor(CELLS))
    assert_q(standard(saved(tmp_path, net), LAKE), CELLS, q)
    assert_q(read(net, env=LAKE), CELLS, q)
    path = saved(tmp_path, net.state_dict())
    if width == 16:
        assert "lookup = true" in refusal(standard, path, LAKE)
    assert_q(standard(path, LAKE, **{"lookup": True} if width == 16 else {}), CELLS, q)
    named = nn.ModuleDict({"emb": net[0], "fc1": net[1], "fc2": net[3]})
    path = saved(tmp_path, named.state_dict())
    assert "lookup_activation" in refusal(standard, path, LAKE)
    assert_q(standard(path, LAKE, lookup_activation="none"), CELLS, q)


def test_small_codes_are_not_taken_for_pixels(tmp_path):
    net, grids = nn.Sequential(nn.Flatten(), *mlp(18, 8, 2)), np.full((1, 3, 3, 2), 7, np.uint8)
    path, x = saved(tmp_path, net.state_dict()), torch.tensor(grids).float()
    for source, how in ((path, {"assume": "standard"}), (net, {})):
        assert 'scaling = "none"' in refusal(read, source, env_factory=Grid, **how)
    assert_q(read(path, {"scaling": "none"}, env_factory=Grid), grids, net(x), env_factory=Grid)
    bright = read(path, assume="standard", env_factory=partial(Grid, 200))
    assert_q(bright, grids, net(x / 255), env_factory=Grid)


def test_an_sb3_agent_on_a_small_grid(tmp_path):
    model, path = save_sb3(tmp_path, DQN, Grid())
    grids = np.random.default_rng(0).integers(0, 11, (2, 3, 3, 2), np.uint8)
    assert_q(read(path, env_factory=Grid), grids, sb3_q(model, grids), env_factory=Grid)


def test_a_branch_on_the_observation_is_traced_as_play_takes_it_or_refused():
    net = nn.Sequential(small_convs(), nn.Linear(294, 6))
    q = net(torch.tensor(SCREENS) / 255)
    net.register_forward_pre_hook(lambda _, x: x[0] / 255 if x[0].max() > 1 else x[0])
    assert_q(read(net, env=PONG), SCREENS, q)
    net = mlp(4, 8, 2)
    net.register_forward_pre_hook(lambda _, x: -x[0] if x[0][0, 2] > 0 else x[0])
    assert "torch.where" in refusal(read, net, env=CARTPOLE)


def atari_zip(tmp_path, env, steps=0):
    model = DQN("MlpPolicy", env, buffer_size=8, policy_kwargs={"net_arch": []})
    model.learn(steps).save(tmp_path / "model")
    return tmp_path / "model.zip"


def test_three_channels_may_be_one_colour_frame(tmp_path):
    game = "PongNoFrameskip-v4"
    env = gym.wrappers.AtariPreprocessing(gym.make(game), screen_size=24, grayscale_obs=False)
    path = atari_zip(tmp_path, env)
    assert "one RGB frame" in refusal(read, path, env=game)
    assert read(path, env_factory=lambda: env).observation.channels_last
    assert read(path, {"stack": 3}, env=game).pixels.stack == 3
    write_zoo(tmp_path, game, env_wrapper=[ATARI_WRAPPER], frame_stack=3)
    assert read(path).pixels.stack == 3


def test_a_wrapper_over_an_id_that_skips_frames_itself(tmp_path):
    path = atari_zip(tmp_path, AtariWrapper(gym.make(PONG), screen_size=24), steps=4)
    assert "frame skip" in refusal(read, path, env=PONG)
    assert read(path, {"frame_skip": 4}, env=PONG).play.frame_skip == 4
    write_zoo(tmp_path, "PongNoFrameskip-v4", env_wrapper=[ATARI_WRAPPER])
    assert read(path, env=PONG).play.frame_skip == 4


def test_frames_that_sb3_did_not_stack(tmp_path):
    game = "PongNoFrameskip-v4"
    own = VecFrameStack(make_atari_env(game, wrapper_kwargs={"screen_size": 24}), 4)
    assert read(atari_zip(tmp_path, own, steps=4), env=game).pixels.pipeline == "sb3"
    frames = gym.wrappers.AtariPreprocessing(gym.make(game), screen_size=24)
    path = atari_zip(tmp_path, gym.wrappers.FrameStackObservation(frames, 4), steps=4)
    assert 'pixels = "gymnasium"' in refusal(read, path, env=game)
    assert read(path, {"pixels": "gymnasium"}, env=game).pixels.pipeline == "gymnasium"


def test_vecnormalize_under_any_name_or_none(tmp_path):
    env = VecNormalize(make_vec_env("MountainCar-v0", seed=0), norm_reward=False)
    model = DQN("MlpPolicy", env, buffer_size=8, seed=0).learn(40)
    model.save(path := tmp_path / "model.zip")
    car, states = {"env": "MountainCar-v0"}, STATES[:, :2] / 20
    assert "trained with VecNormalize" in refusal(read, path, **car)
    env.save(tmp_path / "final.pickle")
    assert_q(read(path, **car), states, sb3_q(model, env.normalize_obs(states)))
    env.step([0])  # the statistics move on, and nothing shows that they are this zip's
    env.save(tmp_path / "final.pickle")
    assert "final.pickle" in refusal(read, path, **car)
    assert_q(read(path, {"scaling": "none"}, **car), states, sb3_q(model, states))


def test_observations_that_a_wrapper_rescaled(tmp_path):
    def rescaled():
        return gym.wrappers.RescaleObservation(gym.make("MountainCar-v0"), np.float32(0), 1)

    _, path = save_sb3(tmp_path, DQN, rescaled())
    assert "ran from 0 to 1" in refusal(read, path, env="MountainCar-v0")
    assert read(path, env_factory=rescaled).actions == 3


def play_case(warm, tmp_path, name, spec=None):
    folder = shared("../cases/cases.json").parent
    case = next(x for x in json.loads((folder / "cases.json").read_text()) if x["name"] == name)
    _, _, file, *flags = shlex.split(case["command"])
    given = {key[2:].replace("-", "_"): x for key, x in zip(flags[::2], flags[1::2], strict=True)}
    shutil.copytree(folder, tmp_path / "cases", copy_function=shutil.copyfile)
    given |= {"spec": write_spec(tmp_path / "spec.toml", **spec)} if spec else {}
    options = EvaluateOptions(**given)
    played = list(episodes(prepare(tmp_path / "cases" / file, options, *warm), options.seeds))
    return played, case["reference"]


@pytest.fixture
def case_code(monkeypatch):
    monkeypatch.syspath_prepend(shared("../cases/cases.json").parent)
    monkeypatch.setattr("sys.dont_write_bytecode", True)


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        *((name, None) for name in ("skrl", "ScalesIfLarge", "vecnorm", "embed_m", "d3d3")),
        ("table_npy", None),
        ("embed", {"lookup_activation": "none"}),
    ],
)
def test_shared_cases_give_their_references(warm, tmp_path, case_code, name, spec):
    played, reference = play_case(warm, tmp_path, name, spec)
    assert played[0].q[0] == pytest.approx(reference["q0"], abs=1e-5)
    assert [one.score for one in played] == reference["returns"]
    assert [one.steps for one in played] == reference["lengths"]


@pytest.mark.parametrize(
    ("name", "cause"), [("rgb", "RGB"), ("skip16", "frame skip"), ("d3pt", "d3rlpy")]
)
def test_shared_cases_are_refused_with_their_cause(warm, tmp_path, name, cause):
    assert cause in refusal(play_case, warm, tmp_path, name)
