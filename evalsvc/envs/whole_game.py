"""Scores the whole game's raw reward through wrappers that are meant for training."""

from typing import Any, SupportsFloat

import gymnasium as gym

from evalsvc.system.errors import BadInput

Env = gym.Env[Any, Any]
Transition = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
RESCALE_REWARDS = {"ClipReward", "ClipRewardEnv", "NormalizeReward"}
"""As Gymnasium, Stable-Baselines3, CleanRL and Tianshou name them. Any other wrapper is taken to
define the reward, except on Atari, where the game does."""


def layers(env: Env) -> list[Env]:
    """The wrappers from the outside in, and then the environment."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def whole_game(env: Env) -> Env:
    wrappers: list[Any] = [one for one in layers(env)[:-1] if not isinstance(one, _RawGame)]
    if not hasattr(env.unwrapped, "ale"):
        wrappers = [one for one in wrappers if type(one).__name__ in RESCALE_REWARDS]
    for wrapper in wrappers:
        if isinstance(wrapper, gym.wrappers.AtariPreprocessing):
            wrapper.terminal_on_life_loss = False
    if not wrappers:
        return env
    if not isinstance(wrappers[-1].env, _RawGame):  # A factory may return one env many times.
        wrappers[-1].env = _RawGame(wrappers[-1].env)
    return _WholeGame(env, wrappers[-1].env)


class _RawGame(gym.Wrapper[Any, Any, Any, Any]):
    """Lies under those wrappers, and notes what the game itself did."""

    score, resets, lives, over = 0.0, 0, 0, False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.resets += 1
        observation, info = self.env.reset(seed=seed, options=options)
        self.lives, self.over = info.get("lives", 0), False
        return observation, info

    def step(self, action: Any) -> Transition:
        _, reward, terminated, truncated, info = transition = self.env.step(action)
        self.score += float(reward)
        self.lives, self.over = info.get("lives", 0), terminated or truncated
        return transition


class _WholeGame(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, raw: _RawGame) -> None:
        super().__init__(env)
        self._raw = raw

    def step(self, action: Any) -> Transition:
        raw = self._raw
        raw.score, lives, resets = 0.0, raw.lives, raw.resets
        observation, _, terminated, truncated, info = self.env.step(action)
        if terminated and not raw.over and raw.lives < lives:
            observation, _ = self.env.reset()  # As in training, where it begins the next life.
            terminated = raw.over
            if raw.resets != resets:
                names = [type(one).__name__ for one in layers(self.env)[:-1] if one is not raw]
                raise BadInput(
                    f"One of the wrappers {', '.join(names)} ends an episode at a lost life and "
                    "then starts a new game, so no whole game can be scored. Leave it out of the "
                    "factory, and state it with --life-loss-terminal."
                )
        return observation, raw.score, terminated, truncated, info
