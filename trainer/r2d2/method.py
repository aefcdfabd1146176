"""A round of R2D2, NGU or Agent57: the games play, and then the learner replays."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.architecture import normalised
from evalsvc_trainer.dqn.deep import round_end, warn_if_all_warm_up
from evalsvc_trainer.games import Games, open_games
from evalsvc_trainer.method import Round, round_generators
from evalsvc_trainer.r2d2.actor import RecurrentActor
from evalsvc_trainer.r2d2.architecture import describe_recurrent
from evalsvc_trainer.r2d2.learner import SequenceLearner
from evalsvc_trainer.r2d2.replay import SequenceReplay
from evalsvc_trainer.r2d2.settings import RecurrentSettings

from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.protocol import Protocol


@contextmanager
def recurrent_method(
    settings: RecurrentSettings, protocol: Protocol, info: EnvInfo, device: str
) -> Iterator["RecurrentQ"]:
    warn_if_all_warm_up(settings)
    workers = hardware.game_workers(settings, protocol, device)
    with (
        open_games(protocol, settings.games, workers, settings.step_timeout) as games,
        hardware.tuned_torch(settings.threads),
    ):
        yield RecurrentQ(settings, protocol, info, torch.device(device), games)


class RecurrentQ:
    def __init__(
        self,
        settings: RecurrentSettings,
        protocol: Protocol,
        info: EnvInfo,
        device: torch.device,
        games: Games,
    ) -> None:
        self.settings = settings
        spec = describe_recurrent(settings, info.observation, len(info.action_names))
        self.replay = SequenceReplay(
            settings, spec, protocol.pixels.stack if protocol.pixels else 1
        )
        self.learner = SequenceLearner(settings, spec, device)
        (rng,) = round_generators(settings.seed, -1, 1)
        self.actor = RecurrentActor(settings, games, self.learner.online, self.replay, rng)

    def play_round(self, start: int, limit: int) -> Round:
        settings, learner = self.settings, self.learner
        end = round_end(settings, start, limit)
        acting, learning = round_generators(settings.seed, start, 2)
        if start % settings.target_every == 0:
            learner.copy_target()
        scores = [
            score
            for first, last in pairwise([*range(start, end, settings.games), end])
            for score in self.actor.play(first, last, acting)
        ]
        self.replay.flush()
        if end == settings.warmup and settings.normalise:
            seen = self.replay.frames()
            learner.scale_inputs(normalised(learner.online.spec.observation, seen, reach=2))
        updates = settings.updates_by(end) - settings.updates_by(start)
        loss_sum, q_sum = self._learn(updates, start, learning) if updates else (0.0, 0.0)
        return Round(
            end=end,
            scores=scores,
            updates=updates,
            loss_sum=loss_sum,
            q_sum=q_sum,
            epsilon=float(settings.epsilons_at(end).mean()),
        )

    def weights(self) -> Weights:
        weights, actor = self.learner.online.to_weights(), self.actor
        if actor.novelty is None:
            return weights
        frozen = {"statistics": actor.novelty.statistics(), "arm": actor.evaluation_arm}
        return replace(weights, network=weights.network.model_copy(update=frozen))

    def state(self) -> dict[str, Any]:
        return {name: getattr(self, name).state() for name in ("learner", "replay", "actor")}

    def restore(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            getattr(self, name).restore(saved)

    def _learn(self, updates: int, step: int, rng: np.random.Generator) -> tuple[float, float]:
        """The loss and the mean Q, summed over the updates."""
        settings, priorities = self.settings, self.replay.priorities
        starts = priorities.sample(rng, updates, settings.batch_size)
        weights = priorities.weights(starts, settings.priority_beta_at(step))
        outcomes = []
        for own_starts, own_weights in zip(starts, weights, strict=True):
            batch = self.replay.sequences(own_starts)
            if self.actor.novelty and settings.rnd and settings.refresh_rnd:
                self.actor.novelty.refresh(batch.rows)
            if settings.has_arms:
                crossed = rng.random(settings.batch_size) < settings.cross_mixture
                batch.rows["arm"][:, crossed] = rng.integers(settings.arms, size=crossed.sum())
            outcomes.append(
                self.learner.update(batch, own_weights, settings.learning_rate_at(step))
            )
        loss, mean_q, errors = (torch.stack(parts) for parts in zip(*outcomes, strict=True))
        priorities.update(starts.ravel(), errors.flatten().double().cpu().numpy())
        return loss.sum().item(), mean_q.sum().item()
