"""Any Gymnasium environment as a `Game`."""

import os
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.game import Step, digest
from evalsvc.spec.network import Observation
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, code_name, load_code

Env = gym.Env[Any, Any]
LARGEST_UNHASHED_BYTES = 128


def open_env(env_id: str, factory: Code | None = None, *, render: bool = False) -> Env:
    if factory is None:
        try:
            env = gym.make(env_id, disable_env_checker=True)
            if render and "rgb_array" in env.metadata.get("render_modes", ()):
                for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
                    os.environ.setdefault(driver, "dummy")  # or pygame looks for a display
                return gym.make(env_id, disable_env_checker=True, render_mode="rgb_array")
            return env
        except (gym.error.Error, ImportError) as error:
            raise BadInput(f"Cannot make {env_id}: {error}") from None
    build = load_code(factory)
    try:
        env = build()
    except Exception as error:
        raise BadInput(
            f"{code_name(factory)} raised {type(error).__name__}: {error}. "
            "An env factory takes no arguments and returns a Gymnasium environment."
        ) from error
    if not isinstance(env, gym.Env):
        raise BadInput(f"{code_name(factory)} must return a gymnasium.Env, not {type(env)}.")
    return env


def observation_of(space: gym.Space[Any]) -> Observation:
    if isinstance(space, gym.spaces.Discrete):
        return Observation(shape=(), dtype="int64", one_hot=int(space.start + space.n))
    if isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary):
        return Observation(
            shape=space.shape, dtype="uint8" if space.dtype == np.uint8 else "float32"
        )
    raise BadInput(
        f"Observations of {space} are neither one array nor one index. "
        "Wrap the environment as in training, and name it with --env-factory MODULE:FACTORY."
    )


class GymGame:
    """With `fresh`, each episode gets a new environment, since wrappers may remember the last."""

    observation: NDArray[Any]

    def __init__(self, build: Callable[[], Env], max_steps: int, *, fresh: bool = False) -> None:
        self._build, self._max_steps, self._fresh = build, max_steps, fresh
        self._env = build()
        self._dtype = np.dtype(observation_of(self._env.observation_space).dtype)
        self._first_action = int(getattr(self._env.action_space, "start", 0))
        self._steps = 0
        self._lives = 0

    def fingerprint(self) -> bytes:
        if self.observation.nbytes <= LARGEST_UNHASHED_BYTES:
            return self.observation.tobytes()
        if self.observation.ndim == 3:  # frame by frame, as the Atari path has them
            return b"".join(map(digest, self.observation))
        return digest(self.observation)

    def reset(self, seed: int) -> None:
        if self._fresh and self._steps:
            self._env.close()
            self._env = self._build()
        observation, info = self._env.reset(seed=seed)
        self.observation = np.asarray(observation, self._dtype, order="C")
        self._steps, self._lives = 0, info.get("lives", 0)

    def executed(self, action: int) -> int:
        return action

    def step(self, action: int) -> Step:
        observation, reward, terminated, truncated, info = self._env.step(
            action + self._first_action
        )
        self.observation = np.asarray(observation, self._dtype, order="C")
        self._steps += 1
        lives, self._lives = self._lives, info.get("lives", 0)
        truncated = truncated or self._steps >= self._max_steps
        return float(reward), bool(terminated), bool(truncated), self._lives < lives

    def render(self) -> NDArray[np.uint8] | None:
        if self._env.render_mode != "rgb_array":
            return None
        return np.asarray(self._env.render(), np.uint8)
