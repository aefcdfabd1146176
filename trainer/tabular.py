"""Q-learning (Watkins 1989) and Double Q-learning (van Hasselt 2010) on a table."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.episodes import TrainingEpisode, draw_seed
from evalsvc_trainer.games import Games, open_games
from evalsvc_trainer.method import Round, next_multiple, round_generators
from evalsvc_trainer.settings import TabularSettings
from numpy.typing import NDArray

from evalsvc.envs.tabular import PROBLEMS, Doubles
from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.episode import Flags
from evalsvc.spec.network import Layer, Network
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import only_allowed
from evalsvc.system.errors import BadInput

ROUND_STEPS = 100
Indices = NDArray[np.int64]


def greedy(values: Doubles, rng: np.random.Generator, mask: Flags | None = None) -> Indices:
    """The best allowed of each row of [rows, actions], with ties broken at random."""
    values = only_allowed(values, mask)
    best = values == values.max(axis=1, keepdims=True)
    choices: Indices = (best + rng.random(values.shape)).argmax(axis=1)
    return choices


@contextmanager
def tabular_method(
    settings: TabularSettings, protocol: Protocol, info: EnvInfo
) -> Iterator["TabularQ"]:
    with open_games(protocol, 1, 0, settings.step_timeout) as games:
        yield TabularQ(settings, protocol, info, games)


class TabularQ:
    """Double Q-learning has two tables. It acts on their mean, and saves that."""

    def __init__(
        self, settings: TabularSettings, protocol: Protocol, info: EnvInfo, games: Games
    ) -> None:
        states, actions = info.observation.one_hot, len(info.action_names)
        if not states:
            raise BadInput(
                f"{settings.algo} needs numbered states, and {settings.env} has none. "
                f"Use --algo dqn, or an env such as {next(iter(PROBLEMS))}."
            )
        if settings.synchronous and protocol.env_id not in PROBLEMS:
            raise BadInput(
                f"Synchronous updates need the rules of the game, which are known for "
                f"{', '.join(PROBLEMS)}. Use --set synchronous=false."
            )
        self.settings, self._env_id = settings, protocol.env_id
        # A table is a linear layer on one-hot states, so it is a checkpoint like any other.
        self._network = Network(
            observation=info.observation,
            actions=actions,
            torso=(),
            q_stream=(Layer(units=actions, activation="none"),),
        )
        self.tables = np.zeros((1 + settings.double, states, actions))
        self._updates = np.zeros_like(self.tables)
        self._visits = np.zeros(states)
        self._games = games
        self._call(TrainingEpisode.reset, draw_seed(*round_generators(settings.seed, -1, 1)))

    def play_round(self, start: int, limit: int) -> Round:
        settings = self.settings
        end = min(limit, next_multiple(start, ROUND_STEPS))
        (rng,) = round_generators(settings.seed, start, 1)
        scores, totals = [], np.zeros(2)
        for step in range(start, end):
            state = self._state
            played = self._call(TrainingEpisode.step, self._choose(state, step, rng))
            action, reward, terminated, truncated, _, score = played
            experience = (state, action, reward, self._state, terminated)
            if settings.synchronous:
                totals += self._update(rng, *self._every_transition(rng))
            else:
                mask = self._mask(over=terminated or truncated)
                totals += self._update(rng, *map(np.atleast_1d, experience), mask=mask)
            if terminated or truncated:
                scores.append(score)
                self._call(TrainingEpisode.reset, draw_seed(rng))
        return Round(
            end=end,
            scores=scores,
            updates=end - start,
            loss_sum=float(totals[0]),
            q_sum=float(totals[1]),
            epsilon=None if settings.epsilon_power else settings.epsilon_at(end),
        )

    def weights(self) -> Weights:
        table = self.tables.mean(axis=0).T.astype(np.float32, order="C")
        bias = np.zeros(len(table), np.float32)
        return Weights(self._network, {"q_stream.0.weight": table, "q_stream.0.bias": bias})

    def state(self) -> dict[str, Any]:
        arrays = (self.tables, self._updates, self._visits)
        return {
            "arrays": [*map(torch.from_numpy, arrays)],
            "episode": self._call(TrainingEpisode.state),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.tables, self._updates, self._visits = (a.numpy().copy() for a in state["arrays"])
        self._call(TrainingEpisode.restore, state["episode"])

    def _call(self, method: Callable[..., Any], *arguments: object) -> Any:
        result, observation = self._games(method, {0: arguments})[0]
        self._state = int(observation) - self._network.observation.first
        return result

    def _mask(self, *, over: bool = False) -> Flags | None:
        return self._call(TrainingEpisode.mask, over) if self.settings.action_mask else None

    def _choose(self, state: int, step: int, rng: np.random.Generator) -> int:
        self._visits[state] += 1
        epsilon = (
            self.settings.epsilon_at(step) / self._visits[state] ** self.settings.epsilon_power
        )
        mask = self._mask()
        if rng.random() < epsilon:
            allowed = np.arange(self._network.actions) if mask is None else np.flatnonzero(mask)
            return int(allowed[rng.integers(len(allowed))])
        return int(greedy(self.tables[:, [state]].sum(axis=0), rng, mask)[0])

    def _every_transition(self, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        problem = PROBLEMS[self._env_id]()
        where = np.divmod(np.arange(problem.end * self._network.actions), self._network.actions)
        next_states = problem.next_state[where]
        return *where, problem.draw_rewards(where, rng), next_states, next_states == problem.end

    def _update(
        self,
        rng: np.random.Generator,
        states: Indices,
        actions: Indices,
        rewards: Doubles,
        next_states: Indices,
        terminal: NDArray[np.bool_],
        *,
        mask: Flags | None = None,
    ) -> tuple[float, float]:
        """Move one table towards its targets; return the loss and the mean Q."""
        settings = self.settings
        learning = int(rng.integers(len(self.tables)))
        chooser, scorer = self.tables[learning], self.tables[learning - 1]  # the same, if only one
        distinct, place = np.unique(next_states, return_inverse=True)
        next_values = scorer[distinct, greedy(chooser[distinct], rng, mask)][place]
        if settings.reward_clip:
            rewards = rewards.clip(-1, 1)
        q = chooser[states, actions]
        error = rewards + settings.gamma * next_values * ~terminal - q
        self._updates[learning, states, actions] += 1
        count = self._updates[learning, states, actions]
        chooser[states, actions] = q + settings.step_size / count**settings.step_size_power * error
        return float(error @ error) / (2 * len(q)), float(q.sum()) / len(q)
