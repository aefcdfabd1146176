"""Plays several games side by side with one pass of the network, and fills the replay."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.cuda import graphed, upload, urgent_stream
from evalsvc_trainer.dqn.flat_network import FlatNetwork
from evalsvc_trainer.dqn.losses import only_allowed
from evalsvc_trainer.dqn.replay import ReplayBuffer
from evalsvc_trainer.episodes import TrainingEpisode, draw_seed
from evalsvc_trainer.games import Games, Replies
from evalsvc_trainer.settings import DeepSettings
from numpy.typing import NDArray
from torch import Tensor


class Actor:
    def __init__(
        self,
        settings: DeepSettings,
        games: Games,
        network: FlatNetwork,
        replay: ReplayBuffer,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.network, self._replay = settings, network, replay
        self._games = games
        self._stream = urgent_stream(network.weights.device)
        self._best_actions = graphed(self._argmax, network.weights.device)
        observation = network.spec.observation
        self._observations = np.empty((settings.games, *observation.shape), observation.dtype)
        self._masks = np.ones((settings.games, network.spec.actions), np.bool_)
        self._restart(range(settings.games), rng)
        replay.start(self._observations)

    def load(self, weights: Tensor) -> None:
        """Play with these weights, and wait for nothing that the GPU is asked to do later."""
        self.network.load(weights)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def epsilon_at(self, step: int) -> float:
        if step < self.settings.warmup:
            return 1.0
        return 0.0 if self.settings.noisy else self.settings.epsilon_at(step)

    def play(self, start: int, end: int, rng: np.random.Generator) -> list[float]:
        """Take steps `start` to `end`, at most one a game; return the scores of ended games."""
        turns = np.arange(start, end) % self.settings.games
        return self._take_turns(turns, self._choose(turns, start, rng), rng)

    def state(self) -> list[dict[str, Any]]:
        states = self._games(TrainingEpisode.state, dict.fromkeys(range(self.settings.games), ()))
        return [state for state, _ in states.values()]

    def restore(self, states: list[dict[str, Any]]) -> None:
        arguments = {game: (state,) for game, state in enumerate(states)}
        self._observe(self._games(TrainingEpisode.restore, arguments))
        self._read_masks(dict.fromkeys(arguments, False))

    def _restart(self, games: Iterable[int], rng: np.random.Generator) -> None:
        seeds = {game: (draw_seed(rng),) for game in games}
        self._observe(self._games(TrainingEpisode.reset, seeds))
        self._read_masks(dict.fromkeys(seeds, False))

    def _read_masks(self, over: dict[int, bool]) -> None:
        if self.settings.action_mask:
            arguments = {game: (ended,) for game, ended in over.items()}
            for game, (mask, _) in self._games(TrainingEpisode.mask, arguments).items():
                self._masks[game] = mask

    def _observe(self, replies: Replies) -> None:
        for game, (_, observation) in replies.items():
            self._observations[game] = observation

    @torch.no_grad()
    def _argmax(
        self, inputs: Tensor, noise: Tensor | None, taus: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor]:
        q = self.network.expectation(self.network.outputs(inputs, noise, taus))
        return (only_allowed(q, mask).argmax(dim=1),)

    def _choose(
        self, turns: NDArray[np.int64], step: int, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        network, settings = self.network, self.settings
        draws, count, rows = rng, len(turns), np.arange(len(turns))
        if settings.exploration_hold > 1:  # each step of a stretch makes the same draws again
            stretch = step // (settings.games * settings.exploration_hold)
            draws = np.random.default_rng([settings.seed, stretch])
            count, rows = settings.games, turns
        choices = draws.integers(network.spec.actions, size=count)[rows]
        if (mask := self._masks[turns] if settings.action_mask else None) is not None:
            choices = (mask + draws.random((count, network.spec.actions))[rows]).argmax(axis=1)
        greedy = draws.random(count)[rows] >= self.epsilon_at(step)
        if greedy.any():
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                (best,) = self._best_actions(
                    network.inputs(torch.from_numpy(self._observations[turns])),
                    network.draw_noise(rng, len(turns)),
                    network.draw_taus(rng, len(turns), self.settings.quantiles),
                    None if mask is None else upload(mask, network.weights.device),
                )
                choices = np.where(greedy, best.cpu().numpy(), choices)
        return choices

    def _take_turns(
        self, turns: NDArray[np.int64], choices: NDArray[np.int64], rng: np.random.Generator
    ) -> list[float]:
        results, scores, last_observations = [], [], {}
        games = turns.tolist()
        arguments = {game: (choice,) for game, choice in zip(games, choices.tolist(), strict=True)}
        replies = self._games(TrainingEpisode.step, arguments)
        self._observe(replies)
        for row, game in enumerate(games):
            action, reward, terminated, truncated, life_lost, score = replies[game][0]
            terminal = terminated or (life_lost and self.settings.life_loss_terminal)
            results.append((action, reward, terminal, terminated or truncated))
            if terminated or truncated:
                scores.append(score)
                last_observations[row] = self._observations[game].copy()
        self._read_masks({game: row in last_observations for row, game in enumerate(games)})
        next_masks = self._masks[turns] if self.settings.action_mask else None
        self._restart((games[row] for row in last_observations), rng)
        actions, rewards, terminals, restarts = map(np.array, zip(*results, strict=True))
        self._replay.add(
            action=actions,
            reward=rewards.clip(-1, 1) if self.settings.reward_clip else rewards,
            terminal=terminals,
            restarted=restarts,
            last_observations=last_observations,
            next_observations=self._observations[turns],
            next_masks=next_masks,
        )
        return scores
