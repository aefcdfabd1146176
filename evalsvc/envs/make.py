"""A protocol in, a game out."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import gymnasium as gym
from ale_py import Action

from evalsvc.envs.atari.actions import action_set
from evalsvc.envs.atari.game import OPENINGS, AtariGame
from evalsvc.envs.atari.serve import FireToServe
from evalsvc.envs.game import Game
from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.maker import env_maker
from evalsvc.envs.open_env import Env, open_env
from evalsvc.envs.registry import env_spec
from evalsvc.spec.atari import AtariRules, Pixels
from evalsvc.spec.protocol import Protocol
from evalsvc.system.user_code import Code


def make_game(
    protocol: Protocol,
    env_factory: Code | None = None,
    *,
    render: bool = False,
    past_limit: bool = False,
) -> Game:
    """The fastest game that is known to equal the stock one."""
    rules, pixels = protocol.atari, protocol.pixels
    if rules is None or pixels is None:
        game = _gym_game(protocol, env_factory, render, past_limit)
        if not protocol.own_env:  # Checking the action is over a quarter of CartPole's step.
            actions: Any = game.env.action_space
            actions.contains = cache(actions.contains)
        return game
    return _with_serve_rule(AtariGame(rules, pixels, protocol.max_steps, quick=True), rules)


def make_stock_game(protocol: Protocol, env_factory: Code | None = None) -> Game:
    """Gymnasium's own wrappers. Rules that they lack are played on a freshly loaded ROM."""
    rules, pixels = protocol.atari, protocol.pixels
    if rules is None or pixels is None:
        return _gym_game(protocol, env_factory, render=False)
    game: Game
    if pixels.pipeline == "gymnasium" and pixels.crop is None and rules.serve not in OPENINGS:
        game = GymGame(partial(_stock_atari, protocol.env_id, rules, pixels), protocol.max_steps)
    else:
        game = AtariGame(rules, pixels, protocol.max_steps, quick=False)
    return _with_serve_rule(game, rules)


def _gym_game(
    protocol: Protocol, env_factory: Code | None, render: bool, past_limit: bool = False
) -> GymGame:
    build: Callable[[], Env]
    if maker := env_maker(protocol, env_factory):
        build = partial(maker, render=render)
    else:
        build = partial(open_env, env_spec(protocol.env_id), protocol.env_kwargs, render=render)
    return GymGame(build, protocol.max_steps, users_own=protocol.own_env, past_limit=past_limit)


def _stock_atari(env_id: str, rules: AtariRules, pixels: Pixels) -> Env:
    env = gym.make(
        env_spec(env_id).id,
        frameskip=1,
        repeat_action_probability=rules.sticky_prob,
        full_action_space=rules.full_action_space,
        max_num_frames_per_episode=rules.max_frames,
        render_mode="rgb_array",
    )
    frames: Env = gym.wrappers.AtariPreprocessing(
        env, noop_max=rules.noop_max, frame_skip=rules.frame_skip, screen_size=pixels.size
    )
    return gym.wrappers.FrameStackObservation(frames, pixels.stack)


def _with_serve_rule(game: Game, rules: AtariRules) -> Game:
    if rules.serve != "fire":
        return game
    actions = action_set(rules.game, rules.full_action_space)
    return FireToServe(game, actions.index(Action.FIRE)) if Action.FIRE in actions else game
