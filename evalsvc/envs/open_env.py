"""Makes a Gymnasium environment from an id or from the user's factory."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from evalsvc.envs.whole_game import Env, layers, whole_game
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, code_name, load_code, running

__all__ = ["Env", "open_env", "step_limit"]

NO_BOX2D = (
    "Box2D is missing; it has no wheel for this Python. Install SWIG and a C++ "
    'compiler, then run this in the project\'s folder: pip install ".[box2d]"'
)


def open_env(
    source: EnvSpec | Code, kwargs: Mapping[str, Any] = {}, *, render: bool = False
) -> Env:
    """Each call has its own copy of `kwargs`, since a constructor may change a list in them."""
    if isinstance(source, EnvSpec):
        with running(f"Making {source.id}", "Check --env-kwarg, and the environment's code."):
            return whole_game(_registered(source, kwargs, render))
    build, name = load_code(source), code_name(source)
    with running(name, "An env factory takes only --env-kwarg's arguments, and returns the env."):
        env = build(**deepcopy(kwargs))
    if not isinstance(env, gym.Env):
        raise BadInput(f"{name} must return a gymnasium.Env, not {type(env)}.")
    return whole_game(env)


def _registered(spec: EnvSpec, kwargs: Mapping[str, Any], render: bool) -> Env:
    def make(**more: Any) -> Env:
        return gym.make(spec, **{**deepcopy(kwargs), **more, "disable_env_checker": True})

    try:
        env = make()
        if render and "rgb_array" in env.metadata.get("render_modes", ()):
            for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
                os.environ.setdefault(driver, "dummy")  # or pygame looks for a display
            env.close()
            return make(render_mode="rgb_array")
        return env
    except (gym.error.Error, ImportError) as error:
        cause = NO_BOX2D if "Box2D is not installed" in str(error) else error
        raise BadInput(f"Cannot make {spec.id}: {cause}") from None


def step_limit(env: Env) -> int | None:
    """The tightest `TimeLimit` among its wrappers."""
    limits = (one for one in layers(env) if isinstance(one, gym.wrappers.TimeLimit))
    return min((limit._max_episode_steps for limit in limits), default=None)
