"""An Atari game played straight on the emulator, with no wrapper between."""

import numpy as np
from ale_py import Action
from numpy.typing import NDArray

from evalsvc.envs.atari.emulator import Emulator
from evalsvc.envs.atari.pixels import FrameProcessor, FrameStack
from evalsvc.envs.game import Step
from evalsvc.spec.atari import AtariRules, Pixels
from evalsvc.spec.reference_scores import REFERENCE_SCORES

OPENINGS = {"sb3": (1, 2), "sb3_start": (1, 2), "tianshou": (1,)}
"""The actions that each library's wrapper plays before the agent's first step."""


class AtariGame:
    def __init__(self, rules: AtariRules, pixels: Pixels, max_steps: int, *, quick: bool) -> None:
        self._emulator = Emulator(rules, quick=quick)
        self._ale = self._emulator.ale
        self._processor = FrameProcessor(
            self._ale, pixels, ntsc=quick and rules.game in REFERENCE_SCORES
        )
        self._stack = FrameStack(pixels)
        self.observation = self._stack.frames
        self.inputs, self.as_given = {"observation": self.observation}, self.observation.copy
        self._max_steps = max_steps
        # For each frame of a step, the buffer that keeps its screen.
        unseen = [None] * (rules.frame_skip - 2)
        self._screen_buffers = [*unseen, self._processor.earlier, self._processor.later][
            -rules.frame_skip :
        ]
        self._opens_each_life = rules.serve == "sb3"
        has_fire = Action.FIRE in self._emulator.actions
        self._opening = OPENINGS.get(rules.serve, ()) if has_fire else ()
        self._steps = self._lives = self._unpaid_reward = 0

    def mask(self) -> None:
        return None

    def figures(self) -> dict[str, float]:
        return {}

    def fingerprint(self) -> bytes:
        return self._stack.fingerprint

    def reset(self, seed: int) -> None:
        self._emulator.start(seed)
        self._processor.earlier.fill(0)
        self._processor.capture(self._processor.later)
        self._steps = 0
        self._unpaid_reward = sum(map(self._hold, self._opening))
        self._lives = self._ale.lives()
        self._processor.update()
        self._stack.restart(self._processor.frame, self._processor.frame_digest)

    def executed(self, action: int) -> int:
        return action

    def step(self, action: int) -> Step:
        ale, processor = self._ale, self._processor
        reward, self._unpaid_reward = self._unpaid_reward + self._hold(action), 0
        lives = ale.lives()
        life_lost = lives < self._lives
        add_frame = self._stack.push
        if life_lost and self._opens_each_life and lives > 0:
            reward += sum(map(self._hold, (0, *self._opening)))
            lives = ale.lives()
            add_frame = self._stack.restart
        self._lives = lives
        self._steps += 1
        processor.update()
        add_frame(processor.frame, processor.frame_digest)
        truncated = self._steps >= self._max_steps or ale.game_truncated()
        return float(reward), ale.game_over(with_truncation=False), truncated, life_lost

    def render(self) -> NDArray[np.uint8]:
        return self._ale.getScreenRGB()

    def close(self) -> None:
        """An emulator holds nothing but memory."""

    def _hold(self, action: int) -> int:
        """Repeat `action` for one step's frames, or until the game ends."""
        frame, over = self._emulator.frame, self._ale.game_over
        button, reward = self._emulator.actions[action], 0
        for screen in self._screen_buffers:
            reward += frame(button)
            if over():
                break
            if screen is not None:
                self._processor.capture(screen)
        return reward
