"""A task that needs memory."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

from evalsvc.spec.episode import Floats


class CartPoleNoVelocity(CartPoleEnv):
    """CartPole, showing only the cart's position and the pole's angle."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode=render_mode)
        whole: Any = self.observation_space
        self.observation_space = gym.spaces.Box(whole.low[::2], whole.high[::2])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Floats, dict[str, Any]]:
        observation, info = super().reset(seed=seed, options=options)
        return observation[::2].copy(), info

    def step(self, action: Any) -> tuple[Floats, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = super().step(action)  # type: ignore[no-untyped-call]
        return observation[::2].copy(), reward, terminated, truncated, info
