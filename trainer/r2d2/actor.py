"""Plays several games side by side, each with its own epsilon, memory and arm."""

from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn.priorities import Slots
from evalsvc_trainer.episodes import TrainingEpisode, draw_seed
from evalsvc_trainer.games import Games, Replies
from evalsvc_trainer.r2d2.arms import Window, best_arm, choose_arm
from evalsvc_trainer.r2d2.learner import best_actions, network_inputs
from evalsvc_trainer.r2d2.novelty import Novelty
from evalsvc_trainer.r2d2.replay import COLUMNS, SequenceReplay
from evalsvc_trainer.r2d2.settings import RecurrentSettings

from evalsvc.networks.recurrent import NguModule, SequenceNetwork
from evalsvc.spec.episode import Flags
from evalsvc.spec.signature import Arrays, take


class RecurrentActor:
    def __init__(
        self,
        settings: RecurrentSettings,
        games: Games,
        network: SequenceNetwork,
        replay: SequenceReplay,
        rng: np.random.Generator,
    ) -> None:
        self._settings, self._games, self._network, self._replay = settings, games, network, replay
        count, observation = settings.games, network.spec.observation
        self.novelty = None
        if isinstance(network, NguModule):
            self.novelty = Novelty(network, count, settings.novelty_window)
        self._windows: list[Window] = [[] for _ in range(count)]
        self._rows: Arrays = {name: np.zeros(count, dtype) for name, dtype in COLUMNS.items()}
        self._rows["observation"] = np.zeros((count, *observation.shape), observation.dtype)
        self._rows["memory"] = np.zeros((count, network.spec.memory_size), np.float32)
        self._rows["mask"] = np.zeros((count, network.spec.actions), np.bool_)
        self._restart(np.arange(count), rng)

    @property
    def evaluation_arm(self) -> int:
        """With a bandit, the one that scored best in all the games' latest episodes."""
        arms = self._settings.arms
        latest = [episode for window in self._windows for episode in window[-2 * arms :]]
        return best_arm(latest, arms) if self._settings.bandit else 0

    def play(self, start: int, end: int, rng: np.random.Generator) -> list[float]:
        """Take steps `start` to `end`, at most one a game; return the scores of ended games."""
        settings, rows = self._settings, self._rows
        turns = np.arange(start, end) % settings.games
        best, epsilon = self._best_actions(turns), settings.epsilons_at(start)[turns]
        explores, mask = rng.random(len(turns)) < epsilon, rows["mask"][turns]
        choices = np.where(explores, (mask + rng.random(mask.shape)).argmax(axis=1), best)
        arguments = zip(turns.tolist(), zip(choices.tolist()), strict=True)
        replies = self._observe(self._games(TrainingEpisode.step, dict(arguments)))
        action, reward, terminated, truncated, life_lost, score = map(
            np.array, zip(*(result for result, _ in replies.values()), strict=True)
        )
        chance = epsilon / mask.sum(axis=1) + (1 - epsilon) * (action == best)
        rows["probability"][turns] = np.where(action == choices, chance, 1)  # else a serve rule's
        rows["previous_action"][turns], rows["previous_reward"][turns] = action, reward
        rows["terminal"][turns] = terminated | (life_lost & settings.life_loss_terminal)
        rows["age"][turns] += 1
        ended = terminated | truncated
        self._read_masks(turns, ended)
        self._replay.add(turns, take(rows, turns), ended)
        scores: list[float] = score[ended].tolist()
        if scores:
            for game, earned in zip(turns[ended], scores, strict=True):
                self._windows[game].append((int(rows["arm"][game]), earned))
                del self._windows[game][: -settings.bandit_window]
            self._restart(turns[ended], rng)
        return scores

    def state(self) -> dict[str, Any]:
        states = self._games(TrainingEpisode.state, dict.fromkeys(range(self._settings.games), ()))
        return {
            "games": [state for state, _ in states.values()],
            "rows": {name: torch.from_numpy(array) for name, array in self._rows.items()},
            "windows": self._windows,
            "novelty": self.novelty.state() if self.novelty else None,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._games(TrainingEpisode.restore, dict(enumerate(zip(state["games"]))))
        self._rows = {name: tensor.numpy().copy() for name, tensor in state["rows"].items()}
        self._windows = state["windows"]
        if self.novelty:
            self.novelty.restore(state["novelty"])

    @torch.no_grad()
    def _best_actions(self, turns: Slots) -> Slots:
        """It also moves each game's memory and intrinsic reward on by a step."""
        network, rows, device = self._network, self._rows, self._network.levels.device
        inputs = network_inputs(take(rows, turns[None]), device)
        memory = torch.from_numpy(rows["memory"][turns]).to(device)
        outputs, memory = network.unroll(inputs, memory)
        rows["memory"][turns] = memory.cpu().numpy()
        if self.novelty:
            rewards = self.novelty.rewards(turns, inputs["observation"][0])
            rows["episodic_reward"][turns], rows["previous_intrinsic_reward"][turns] = rewards
        return best_actions(network, outputs, inputs)[0].cpu().numpy()

    def _restart(self, games: Slots, rng: np.random.Generator) -> None:
        for array in self._rows.values():
            array[games] = 0
        seeds = {game: (draw_seed(rng),) for game in games.tolist()}
        for game in self._observe(self._games(TrainingEpisode.reset, seeds)):
            if self.novelty:
                self.novelty.forget(game)
                self._rows["arm"][game] = choose_arm(self._windows[game], self._settings, rng)
        ended = np.zeros(len(games), np.bool_)
        self._read_masks(games, ended)
        self._replay.add(games, take(self._rows, games), ended)

    def _read_masks(self, games: Slots, ended: Flags) -> None:
        self._rows["mask"][games] = True
        if self._settings.action_mask:
            arguments = dict(zip(games.tolist(), zip(ended.tolist()), strict=True))
            for game, (mask, _) in self._games(TrainingEpisode.mask, arguments).items():
                self._rows["mask"][game] = mask

    def _observe(self, replies: Replies) -> Replies:
        for game, (_, observation) in replies.items():
            self._rows["observation"][game] = observation
        return replies
