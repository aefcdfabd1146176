"""Plays several games side by side with one pass of the network, and fills the replay."""

from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn.flat_network import FlatNetwork
from evalsvc_trainer.dqn.replay import ReplayBuffer
from evalsvc_trainer.episodes import TrainingEpisode
from evalsvc_trainer.settings import DeepSettings
from numpy.typing import NDArray

from evalsvc.spec.protocol import Protocol


class Actor:
    def __init__(
        self,
        settings: DeepSettings,
        protocol: Protocol,
        network: FlatNetwork,
        replay: ReplayBuffer,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.network, self._replay = settings, network, replay
        self._episodes = [TrainingEpisode(protocol) for _ in range(settings.games)]
        observation = network.spec.observation
        self._observations = np.empty((settings.games, *observation.shape), observation.dtype)
        for index, episode in enumerate(self._episodes):
            episode.restart(rng)
            self._observations[index] = episode.game.observation
        replay.start(self._observations)

    def epsilon_at(self, step: int) -> float:
        if step < self.settings.warmup:
            return 1.0
        return 0.0 if self.settings.noisy else self.settings.epsilon_at(step)

    def play(self, start: int, end: int, rng: np.random.Generator) -> list[float]:
        """Take steps `start` to `end`, at most one a game; return the scores of ended games."""
        turns = np.arange(start, end) % self.settings.games
        return self._take_turns(turns, self._choose(turns, self.epsilon_at(start), rng), rng)

    def state(self) -> list[dict[str, Any]]:
        return [episode.state() for episode in self._episodes]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for index, (episode, state) in enumerate(zip(self._episodes, states, strict=True)):
            episode.restore(state)
            self._observations[index] = episode.game.observation

    @torch.no_grad()
    def _choose(
        self, turns: NDArray[np.int64], epsilon: float, rng: np.random.Generator
    ) -> NDArray[np.int64]:
        network = self.network
        choices = rng.integers(network.spec.actions, size=len(turns))
        greedy = rng.random(len(turns)) >= epsilon
        if greedy.any():
            outputs = network.outputs(
                network.inputs(torch.from_numpy(self._observations[turns])),
                network.draw_noise(rng, len(turns)),
                network.draw_taus(rng, len(turns), self.settings.quantiles),
            )
            best = network.expectation(outputs).argmax(dim=1).cpu().numpy()
            choices = np.where(greedy, best, choices)
        return choices

    def _take_turns(
        self, turns: NDArray[np.int64], choices: NDArray[np.int64], rng: np.random.Generator
    ) -> list[float]:
        results, scores, last_observations = [], [], {}
        for row, (turn, choice) in enumerate(zip(turns.tolist(), choices.tolist(), strict=True)):
            episode = self._episodes[turn]
            action, reward, terminated, truncated, life_lost = episode.step(choice)
            terminal = terminated or (life_lost and self.settings.life_loss_terminal)
            results.append((action, reward, terminal, terminated or truncated))
            if terminated or truncated:
                scores.append(episode.score)
                last_observations[row] = np.array(
                    episode.game.observation, self._observations.dtype
                )
                episode.restart(rng)
            self._observations[turn] = episode.game.observation
        actions, rewards, terminals, restarts = map(np.array, zip(*results, strict=True))
        self._replay.add(
            action=actions,
            reward=rewards.clip(-1, 1) if self.settings.reward_clip else rewards,
            terminal=terminals,
            restarted=restarts,
            last_observations=last_observations,
            next_observations=self._observations[turns],
        )
        return scores
