"""A game as training plays it: episode after episode, and able to return to any moment."""

from array import array
from typing import Any

import numpy as np

from evalsvc.envs.game import episode_fault
from evalsvc.envs.make import make_game
from evalsvc.spec.episode import Flags
from evalsvc.spec.protocol import Protocol
from evalsvc.system.user_code import Code

# Far from the small seeds that people evaluate on, so no evaluation replays a training episode.
SEEDS = (2**40, 2**62)
OWN_ENV_SEEDS = range(2**29, 2**30 + 2**29)
"""Many environments of users' own take no seed over 31 bits."""


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(*SEEDS))


class TrainingEpisode:
    def __init__(self, protocol: Protocol, maker: Code | None = None) -> None:
        self.game, self._own_env = make_game(protocol, maker), protocol.own_env
        self.score = 0.0
        self._seed = 0
        self._choices = array("i")

    def reset(self, seed: int) -> None:
        self._begin(OWN_ENV_SEEDS[seed % len(OWN_ENV_SEEDS)] if self._own_env else seed)

    def mask(self, over: bool = False) -> Flags:
        """Once the episode is `over`, a mask may be absent or allow nothing. Then it allows all."""
        if (mask := self.game.mask()) is not None and mask.any():
            return mask
        if over:
            return np.ones(1, np.bool_)
        what = "gave no action mask" if mask is None else "allowed no action"
        raise episode_fault(what, self._seed, len(self._choices) - 1)

    def _begin(self, seed: int) -> None:
        self.game.reset(seed)
        self.score, self._seed, self._choices = 0.0, seed, array("i")

    def step(self, choice: int) -> tuple[int, float, bool, bool, bool, float]:
        """The executed action, the raw reward, terminated, truncated, life lost, and the score."""
        self._choices.append(choice)
        action = self.game.executed(choice)
        reward, terminated, truncated, life_lost = self.game.step(action)
        self.score += reward
        return action, reward, terminated, truncated, life_lost, self.score

    def state(self) -> dict[str, Any]:
        return {"seed": self._seed, "choices": self._choices.tolist()}

    def restore(self, state: dict[str, Any]) -> None:
        """An episode is a function of its seed and actions, so playing them again restores it."""
        self._begin(state["seed"])
        for choice in state["choices"]:
            self.step(choice)
