"""Presses FIRE for an agent that would otherwise wait for ever to serve."""

import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.game import Game, Step

MAX_TRIES = 8
MOVING_PIXEL_SHARE = 1e-4
MOVING_FRAMES = 2


class FireToServe:
    """FIRE replaces the agent's action at the start and after each lost life.

    It stops when a reward comes, when two observations running each change, or after eight tries.
    """

    def __init__(self, game: Game, fire: int) -> None:
        self._game, self._fire = game, fire
        self.inputs, self.mask, self.close = game.inputs, game.mask, game.close
        self.as_given = game.as_given
        self.figures = game.figures
        self._tries_left = self._moving_frames = 0

    @property
    def observation(self) -> NDArray[np.uint8]:
        return self._game.observation

    def fingerprint(self) -> bytes:
        return self._game.fingerprint()

    def reset(self, seed: int) -> None:
        self._game.reset(seed)
        self._tries_left, self._moving_frames = MAX_TRIES, 0

    def executed(self, action: int) -> int:
        return self._fire if self._tries_left else action

    def step(self, action: int) -> Step:
        before = self.observation.copy() if self._tries_left else None
        step = reward, _, _, life_lost = self._game.step(self.executed(action))
        if life_lost:
            self._tries_left, self._moving_frames = MAX_TRIES, 0
        elif before is not None:
            moved = np.mean(before != self.observation) >= MOVING_PIXEL_SHARE
            self._moving_frames = self._moving_frames + 1 if moved else 0
            served = reward != 0 or self._moving_frames >= MOVING_FRAMES
            self._tries_left = 0 if served else self._tries_left - 1
        return step

    def render(self) -> NDArray[np.uint8] | None:
        return self._game.render()
