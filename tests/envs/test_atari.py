"""The fast Atari path against Gymnasium's and SB3's own wrappers."""

import cv2
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from evalsvc.checkpoints.reading import Reading, assumption
from evalsvc.envs.atari.actions import action_set
from evalsvc.envs.make import make_game, make_stock_game
from evalsvc.envs.protocols import named_protocol, resolve_protocol
from evalsvc.envs.registry import current_env_id
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.atari import Pixels
from evalsvc.spec.protocol import PlaySettings
from evalsvc.spec.reference_scores import REFERENCE_SCORES
from evalsvc.system.errors import BadInput

FIRE = 1


def env_id(game):
    return f"ALE/{game.title().replace('_', '')}-v5"


def protocol(env, pixels=None, **play):
    return resolve_protocol(PlaySettings(env=env, **play), pixels or Pixels())


def standard_env(env, noop_max=30, frame_skip=4, size=84, **rules):
    raw = gym.make(env, frameskip=1, **rules)
    frames = AtariPreprocessing(raw, noop_max=noop_max, frame_skip=frame_skip, screen_size=size)
    return FrameStackObservation(frames, 4)


def assert_plays_alike(game, stock, seed, steps):
    """Random actions until the game ends or `steps` pass; gives the last step's flags."""
    actions = np.random.default_rng(seed).integers(stock.action_space.n, size=steps).tolist()
    game.reset(seed)
    expected, _ = stock.reset(seed=seed)
    for step, action in enumerate(actions):
        assert np.array_equal(game.observation, expected), f"seed {seed}, step {step}"
        lives = stock.unwrapped.ale.lives()
        expected, *outcome, info = stock.step(action)
        assert game.step(action) == (*outcome, info["lives"] < lives), f"seed {seed}, step {step}"
        if any(outcome[1:]):
            break
    return outcome[1:]


def check_game(name, sticky, seeds, steps):
    game = make_game(protocol(env_id(name), sticky_prob=sticky))
    stock = standard_env(env_id(name), repeat_action_probability=sticky)
    ale = stock.unwrapped.ale
    assert list(action_set(name, False)) == ale.getMinimalActionSet()
    for seed in seeds:
        assert_plays_alike(game, stock, seed, steps)


@pytest.mark.parametrize("name", REFERENCE_SCORES)
def test_every_game_matches_stock_over_episodes_in_a_row(name):
    check_game(name, 0.25, seeds=(7, 2**62), steps=80)


@pytest.mark.long
@pytest.mark.parametrize("sticky", [0.0, 0.25])
@pytest.mark.parametrize("name", REFERENCE_SCORES)
def test_every_game_matches_stock_at_length(name, sticky):
    check_game(name, sticky, seeds=(0, 1, 2), steps=700)


@pytest.mark.parametrize("sticky", [0.0, 0.25, 0.1])
def test_whole_games_end_as_in_stock(sticky):
    game = make_game(protocol("ALE/Breakout-v5", sticky_prob=sticky))
    stock = standard_env("ALE/Breakout-v5", repeat_action_probability=sticky)
    for seed in (0, 1):
        assert assert_plays_alike(game, stock, seed, 5000) == [True, False]


def test_skiing_has_no_fire_even_in_its_full_action_space():
    stock = gym.make("ALE/Skiing-v5", full_action_space=True).unwrapped
    assert [action.name for action in action_set("skiing", True)] == stock.get_action_meanings()


def test_sticky_draws_stay_in_step_through_a_long_episode():
    check_game("pong", 0.25, seeds=[3], steps=1100)
    check_game("enduro", 0.25, seeds=[3], steps=1100)


@pytest.mark.parametrize("frame_skip", [1, 2, 5])
def test_other_rules_match_stock(frame_skip):
    rules = {"noop_max": 0, "frame_skip": frame_skip, "full_action_space": True}
    game = make_game(protocol("ALE/Tetris-v5", Pixels(size=64), max_frames=203, **rules))
    stock = standard_env("ALE/Tetris-v5", size=64, max_num_frames_per_episode=203, **rules)
    assert assert_plays_alike(game, stock, 4, 500) == [False, True]


@pytest.mark.parametrize("crop", [(34, 194, 0, 160), (0, 210, 9, 150)])
def test_a_crop_is_of_the_pooled_screen(crop):
    game = make_game(protocol("ALE/Pong-v5", Pixels(crop=crop)))
    stock = standard_env("ALE/Pong-v5", size=(160, 210))
    game.reset(3), stock.reset(seed=3)
    for step in range(30):
        game.step(step % 6)
        screen = stock.step(step % 6)[0][-1][crop[0] : crop[1], crop[2] : crop[3]]
        expected = cv2.resize(screen, (84, 84), interpolation=cv2.INTER_AREA)
        assert np.array_equal(game.observation[-1], expected)


def test_fingerprints_are_those_of_the_stock_game():
    rules = protocol("ALE/Breakout-v5", serve="fire")
    fast, stock = make_game(rules), make_stock_game(rules)
    fast.reset(1), stock.reset(1)
    for _ in range(60):
        assert fast.fingerprint() == stock.fingerprint()
        assert fast.step(0) == stock.step(0)


def test_fire_is_pressed_at_each_serve_and_only_then():
    game = make_game(protocol("ALE/Breakout-v5", serve="fire"))
    game.reset(0)
    since_serve, lives_lost, terminated = 0, 0, False
    while not terminated:
        action = game.executed(0)
        assert action == FIRE if since_serve < 2 else since_serve < 8 or action == 0
        _, terminated, _, life_lost = game.step(action)
        since_serve = 0 if life_lost else since_serve + 1
        lives_lost += life_lost
    assert lives_lost == 5


@pytest.mark.parametrize("env", ["BreakoutNoFrameskip-v4", "MsPacmanNoFrameskip-v4"])
def test_sb3_pixels_and_serve_match_its_wrapper_stack(env):
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    stock = VecFrameStack(make_atari_env(env, seed=5), 4)
    expected = stock.reset()
    game = make_game(protocol(env, Pixels(pipeline="sb3"), serve="sb3"))
    game.reset(5)
    generator, score, terminated = np.random.default_rng(0), 0, False
    while not terminated:
        assert np.array_equal(game.observation, expected[0].transpose(2, 0, 1))
        action = int(generator.integers(4))
        expected, _, _, (info,) = stock.step([action])
        reward, terminated, _, _ = game.step(action)
        score += reward
    assert score == info["episode"]["r"]


def opencv_grey(env):
    """All that GrayScaleObservation does in Gymnasium 0.29, which cannot be installed beside 1."""
    space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    return gym.wrappers.TransformObservation(
        env, lambda frame: cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), space
    )


@pytest.mark.parametrize(
    ("stated", "grey"),
    [({}, opencv_grey), ({"grey": "gymnasium"}, gym.wrappers.GrayscaleObservation)],
)
def test_cleanrl_pixels_match_its_wrapper_stack(stated, grey):
    from stable_baselines3.common import atari_wrappers as sb3

    stock = sb3.MaxAndSkipEnv(sb3.NoopResetEnv(gym.make("SeaquestNoFrameskip-v4")))
    stock = gym.wrappers.ResizeObservation(sb3.FireResetEnv(stock), (84, 84))
    stock = FrameStackObservation(grey(stock), 4)
    pixels = assumption("cleanrl").under(Reading(**stated)).screen()
    game = make_game(protocol("SeaquestNoFrameskip-v4", pixels, serve="sb3"))
    assert_plays_alike(game, stock, 2, 60)


def test_cleanrl_plays_at_the_epsilon_that_its_script_passes():
    assert named_protocol("cleanrl").epsilon == 0.01


def test_a_released_cleanrl_run_keeps_its_pixels_and_is_no_baseline():
    released = Pixels.model_validate({"pipeline": "cleanrl", "size": 84, "stack": 4, "crop": None})
    assert "grey" not in released.model_dump_json()
    assert Reading.of(PlaySettings(), TrainingFacts(), released).screen() == released
    old, new = (protocol("ALE/Pong-v5", x) for x in (released, assumption("cleanrl").screen()))
    assert old.differences(new) == {"grey": ("gymnasium", "opencv")}


@pytest.mark.parametrize("env", ["BreakoutNoFrameskip-v4", "MsPacmanNoFrameskip-v4"])
def test_tianshou_matches_its_test_environment(env):
    wrappers = pytest.importorskip("tianshou.env.atari.atari_wrapper")
    stock = wrappers.wrap_deepmind(gym.make(env), episode_life=False, clip_rewards=False)
    assumed = assumption("tianshou")
    game = make_game(protocol(env, assumed.screen(), serve=assumed.serve))
    game.reset(2)
    expected, lives_lost = stock.reset(seed=2)[0], 0
    for action in np.random.default_rng(0).integers(4, size=2000).tolist():
        assert np.array_equal(game.observation, expected)
        expected, *outcome, _ = stock.step(action)
        *ours, life_lost = game.step(action)
        assert ours == outcome
        if (lives_lost := lives_lost + life_lost) == 2:
            break
    assert lives_lost == 2


def test_sb3_without_life_loss_serves_only_at_the_start():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    env = "BreakoutNoFrameskip-v4"
    stock = AtariWrapper(gym.make(env), terminal_on_life_loss=False, clip_reward=False)
    stock = gym.wrappers.ReshapeObservation(stock, (1, 84, 84))
    game = make_game(protocol(env, Pixels(pipeline="sb3", stack=1), serve="sb3_start"))
    assert assert_plays_alike(game, stock, 1, 2000) == [True, False]


@pytest.mark.parametrize("version", ["v0", "v4"])
def test_an_id_is_never_played_by_other_rules_than_its_own(version):
    successor = f"PongNoFrameskip-{version}"
    assert current_env_id(f"PongDeterministic-{version}") == successor
    for env in (f"PongDeterministic-{version}", f"Pong-{version}"):
        with pytest.raises(BadInput, match=f"--env {successor}"):
            protocol(env)
    assert protocol(f"Pong-{version}", frame_skip=4).atari.frame_skip == 4  # as a stored run says
