"""Any Gymnasium environment as a `Game`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.game import Step, digest
from evalsvc.envs.open_env import Env, observation_of

LARGEST_UNHASHED_BYTES = 128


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
