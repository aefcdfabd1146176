"""Any Gymnasium environment as a `Game`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.game import NO_SEED, Step, digest, episode_fault
from evalsvc.envs.open_env import Env
from evalsvc.envs.spaces import features, mask_part, observation_of, reader
from evalsvc.envs.whole_game import layers
from evalsvc.spec.episode import Flags
from evalsvc.spec.signature import Arrays
from evalsvc.system import child_process
from evalsvc.system.child_process import IDLE, SEED, STEP
from evalsvc.system.errors import EvalsvcError, explained
from evalsvc.system.global_random import seed_global_generators

LARGEST_UNHASHED_BYTES = 128
DEEPEST_INFO = 3


class GymGame:
    """With `users_own`, each episode gets a new environment, since it may remember the last.

    With `past_limit`, its `TimeLimit` wrappers are lifted, and only `max_steps` cuts it off.
    """

    observation: NDArray[Any]
    seeds_globals = True
    """Of the user's own: each episode's seed also sets the global random generators."""

    def __init__(
        self,
        build: Callable[[], Env],
        max_steps: int,
        *,
        users_own: bool = False,
        past_limit: bool = False,
    ) -> None:
        self._build, self._max_steps = build, max_steps
        self._users_own, self._past_limit = users_own, past_limit
        self._position, self._is_open = child_process.position, False
        self._seed, self._steps = NO_SEED, 0
        self.inputs: Arrays = {}
        if not users_own:
            self._open()

    def fingerprint(self) -> bytes:
        if self.observation.nbytes <= LARGEST_UNHASHED_BYTES:
            return self.observation.tobytes()
        if self.observation.ndim == 3:  # frame by frame, as the Atari path has them
            return b"".join(map(digest, self.observation))
        return digest(self.observation)

    def reset(self, seed: int) -> None:
        if self._users_own:
            self.close()
        self._seed, self._steps = seed, 0
        self._position[SEED], self._position[STEP] = seed, -1
        try:
            if self._users_own:
                if self.seeds_globals:
                    seed_global_generators(seed)
                self._open()
                self._position[SEED], self._position[STEP] = seed, -1  # making it may have played
            observation, self._info = self.env.reset(seed=seed)
            self._last_info, self._given = dict(self._info), observation
            self.inputs["observation"] = self.observation = self._read(observation)
            self._lives = self._info.get("lives", 0)
        except (Exception, SystemExit) as error:
            raise self._fault(error, -1) from error
        finally:
            self._position[STEP] = IDLE

    def executed(self, action: int) -> int:
        return action

    def step(self, action: int) -> Step:
        position, step = self._position, self._steps
        position[SEED], position[STEP] = self._seed, step
        try:
            observation, reward, terminated, truncated, info = self.env.step(
                action + self._first_action
            )
            self._info, self._given = info, observation
            self._last_info.update(info)
            self.inputs["observation"] = self.observation = self._read(observation)
            if not math.isfinite(reward := float(reward)):
                raise episode_fault(f"paid a reward of {reward}", self._seed, step)
            self._steps = step + 1
            lives, self._lives = self._lives, info.get("lives", 0)
            truncated = truncated or self._steps >= self._max_steps
            return reward, bool(terminated), bool(truncated), self._lives < lives
        except (Exception, SystemExit) as error:
            raise self._fault(error, step) from error
        finally:
            position[STEP] = IDLE

    def mask(self) -> Flags | None:
        try:
            mask = self._info.get("action_mask")
            if mask is None and self._ask_for_mask:
                mask = self._ask_for_mask()
            if mask is None and self._mask_part:
                mask = self.observation[self._mask_part.columns]
            return None if mask is None else self._as_flags(np.array(mask))
        except Exception as error:
            raise self._fault(error, self._steps - 1) from error

    def features(self) -> dict[str, slice] | None:
        return features(self._layout)

    def as_given(self) -> Any:
        return deepcopy(self._given)

    def figures(self) -> dict[str, float]:
        return dict(_numbers(self._last_info))

    def random_play(self, seed: int) -> Iterator[tuple[bytes, float]]:
        """An episode of allowed actions: each observation's fingerprint, and the reward before."""
        generator, reward, over = np.random.default_rng(seed), 0.0, False
        self.reset(seed)
        yield self.fingerprint(), reward
        while not over:
            mask = self.mask()
            allowed = np.flatnonzero(mask) if mask is not None and mask.any() else self._actions
            reward, terminated, truncated, _ = self.step(int(generator.choice(allowed)))
            over = terminated or truncated
            yield self.fingerprint(), reward

    def render(self) -> NDArray[np.uint8] | None:
        if self.env.render_mode != "rgb_array":
            return None
        return np.asarray(self.env.render(), np.uint8)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open, step = False, self._steps - 1
        self._position[SEED], self._position[STEP] = self._seed, step
        try:
            self.env.close()
        except (Exception, SystemExit) as error:
            what = f"raised {type(error).__name__}: {error!s:.500} as it was closed"
            raise episode_fault(what, self._seed, step) from error
        finally:
            self._position[STEP] = IDLE

    def _open(self) -> None:
        self.env = env = self._build()
        self._is_open = True
        if not hasattr(self, "_layout"):
            self._layout = observation_of(env.observation_space)
            self._read = reader(self._layout)
        self._first_action = int(getattr(env.action_space, "start", 0))
        self._actions = int(getattr(env.action_space, "n", 0))
        self._mask_part = mask_part(self._layout, self._actions)
        self._ask_for_mask: Callable[[], Any] | None = None
        with suppress(AttributeError):
            self._ask_for_mask = env.get_wrapper_attr("action_masks")
        if self._past_limit:
            _lift_time_limits(env)

    def _as_flags(self, mask: NDArray[Any]) -> Flags:
        """A list of allowed actions, or a mask of 0 and -inf, must not be read as flags."""
        flags = mask.astype(np.bool_, copy=False)
        if mask.size != self._actions or not (flags is mask or (flags == mask).all()):
            what = f"gave the mask {mask!s:.200}, not 1 or 0 for each of {self._actions} actions,"
            raise episode_fault(what, self._seed, self._steps - 1)
        return flags.reshape(-1)

    def _fault(self, error: BaseException, step: int) -> EvalsvcError:
        if isinstance(error, EvalsvcError | MemoryError):
            return explained(error)
        return episode_fault(f"raised {type(error).__name__}: {error!s:.500}", self._seed, step)


def _numbers(info: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The keys of a table inside it are joined by a dot."""
    for key, value in info.items():
        if isinstance(value, Mapping) and prefix.count(".") < DEEPEST_INFO:
            yield from _numbers(value, f"{prefix}{key}.")
        elif not isinstance(value, str | bytes):
            with suppress(Exception):
                if math.isfinite(number := float(value.item() if np.ndim(value) else value)):
                    yield f"{prefix}{key}", number


def _lift_time_limits(env: Env) -> None:
    wrappers = layers(env)
    # An agent that sees the clock has learned that nothing follows the limit.
    if not any(isinstance(one, gym.wrappers.TimeAwareObservation) for one in wrappers):
        for wrapper in wrappers:
            if isinstance(wrapper, gym.wrappers.TimeLimit):
                wrapper._max_episode_steps = 2**62
