"""A game as training plays it: episode after episode, and able to return to any moment."""

from array import array
from typing import Any

import numpy as np

from evalsvc.envs.make import make_game
from evalsvc.spec.protocol import Protocol

# Far from the small seeds that people evaluate on, so no evaluation replays a training episode.
SEEDS = (2**40, 2**62)


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(*SEEDS))


class TrainingEpisode:
    def __init__(self, protocol: Protocol) -> None:
        self.game = make_game(protocol)
        self.score = 0.0
        self._seed = 0
        self._choices = array("i")

    def reset(self, seed: int) -> None:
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
        self.reset(state["seed"])
        for choice in state["choices"]:
            self.step(choice)
