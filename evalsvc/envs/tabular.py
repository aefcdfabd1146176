"""Small problems whose true action values are known, as Gymnasium environments.

Moves are certain and only rewards are random, so actions alone tell an episode's states.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

MAX_EPISODE_STEPS = 1000
Doubles = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Problem:
    """Every array is [states, actions]. Play starts in state 0, and the last state ends it.

    A reward is `win` with probability `odds`, else `loss`, plus normal noise of sd `noise`.
    """

    next_state: NDArray[np.int64]
    win: Doubles
    loss: Doubles
    odds: Doubles
    noise: Doubles

    @classmethod
    def blank(cls, states: int, actions: int) -> "Problem":
        """Every action ends the episode and pays nothing; `states` leaves out the end."""
        shape = (states + 1, actions)
        return cls(np.full(shape, states), *(np.zeros(shape) for _ in range(4)))

    @property
    def end(self) -> int:
        return len(self.next_state) - 1

    def draw_rewards(self, where: Any, rng: np.random.Generator) -> Doubles:
        """One reward for each entry that the index `where` picks."""
        shape = np.shape(self.odds[where])
        paid = np.where(rng.random(shape) < self.odds[where], self.win[where], self.loss[where])
        return np.asarray(paid + self.noise[where] * rng.standard_normal(shape))

    def optimal_q(self, gamma: float) -> Doubles:
        """Q* by value iteration."""
        reward = self.odds * self.win + (1 - self.odds) * self.loss
        q = np.zeros_like(reward)
        for _ in range(MAX_EPISODE_STEPS):
            q, previous = reward + gamma * q.max(axis=1)[self.next_state], q
            if np.array_equal(q, previous):
                break
        return q

    def states_visited(self, actions: Iterable[int]) -> list[int]:
        """The state in which each action was taken."""
        states = [0]
        for action in actions:
            states.append(int(self.next_state[states[-1], action]))
        return states[:-1]


def _maximization_bias() -> Problem:
    """Sutton and Barto's example 6.7. In A, even actions go right and odd ones left, to B."""
    problem = Problem.blank(states=2, actions=10)
    problem.next_state[0, 1::2] = 1
    problem.loss[1], problem.noise[1] = -0.1, 1
    return problem


def _roulette() -> Problem:
    """After van Hasselt (2010). Action 0 quits; 170 bets of $1 each lose 2/38 on average."""
    pockets_covered = np.repeat([1, 2, 3, 4, 6, 12, 18], [38, 66, 21, 22, 11, 6, 6])
    problem = Problem.blank(states=1, actions=171)
    problem.next_state[0, 1:] = 0
    problem.win[0, 1:], problem.loss[0, 1:] = 36 / pockets_covered - 1, -1
    problem.odds[0, 1:] = pockets_covered / 38
    return problem


def _grid_world() -> Problem:
    """van Hasselt (2010). State 3 * row + column from the bottom left; up, right, down, left."""
    problem = Problem.blank(states=9, actions=4)
    rows, columns = np.divmod(np.arange(8)[:, None], 3)
    rows, columns = np.add(rows, [1, 0, -1, 0]), np.add(columns, [0, 1, 0, -1])
    problem.next_state[:8] = 3 * rows.clip(0, 2) + columns.clip(0, 2)
    problem.win[:8], problem.loss[:8], problem.odds[:8] = 10, -12, 0.5
    problem.loss[8] = 5
    return problem


def _risky_arm() -> Problem:
    """Arm 0 pays 1. Arm 1 pays 6 or -2 with equal odds: a better mean and a worse tail."""
    problem = Problem.blank(states=1, actions=2)
    problem.win[0], problem.loss[0], problem.odds[0] = (1, 6), (1, -2), 0.5
    return problem


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "evalsvc/MaximizationBias-v0": cache(_maximization_bias),
    "evalsvc/Roulette-v0": cache(_roulette),
    "evalsvc/GridWorld-v0": cache(_grid_world),
    "evalsvc/RiskyArm-v0": cache(_risky_arm),
}


class TabularEnv(gym.Env[int, int]):
    def __init__(self, problem_id: str) -> None:
        self.problem = PROBLEMS[problem_id]()
        states, actions = self.problem.next_state.shape
        self.observation_space: gym.Space[Any] = gym.spaces.Discrete(states)
        self.action_space: gym.Space[Any] = gym.spaces.Discrete(actions)
        self._state = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        reward = float(self.problem.draw_rewards((self._state, action), self.np_random))
        self._state = int(self.problem.next_state[self._state, action])
        return self._state, reward, self._state == self.problem.end, False, {}


def register() -> None:
    """Make the problems known to `gymnasium.make`. Calling it again does nothing."""
    for env_id in PROBLEMS:
        if env_id not in gym.registry:
            gym.register(
                env_id,
                entry_point=f"{__name__}:TabularEnv",
                max_episode_steps=MAX_EPISODE_STEPS,
                kwargs={"problem_id": env_id},
            )
