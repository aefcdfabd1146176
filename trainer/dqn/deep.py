"""The one loop of the DQN family.

Training goes in rounds. In each, the actor plays with the weights that the round began with, and
the learner replays what was known when it began. Neither reads what the other writes until the
round ends, so they can run side by side and still give one result.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.actor import Actor
from evalsvc_trainer.dqn.architecture import describe_network
from evalsvc_trainer.dqn.background import BackgroundThread
from evalsvc_trainer.dqn.learner import Batch, Learner, Outcome, captured_update
from evalsvc_trainer.dqn.priorities import Doubles, Priorities, Slots
from evalsvc_trainer.dqn.replay import Layout, ReplayBuffer
from evalsvc_trainer.method import Round, next_multiple, round_generators
from evalsvc_trainer.settings import DeepSettings

from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.protocol import Protocol

CHUNK_BYTES = 1 << 15
"""Observations are prepared about this much at a time: many vector batches, or one of frames."""


@contextmanager
def deep_method(
    settings: DeepSettings, protocol: Protocol, info: EnvInfo, device: str
) -> Iterator["DeepQ"]:
    with (
        hardware.tuned_torch(settings.threads),
        closing(BackgroundThread(torch.device(device), threaded=settings.overlap)) as lane,
    ):
        yield DeepQ(settings, protocol, info, torch.device(device), lane)


class DeepQ:
    def __init__(
        self,
        settings: DeepSettings,
        protocol: Protocol,
        info: EnvInfo,
        device: torch.device,
        lane: BackgroundThread,
    ) -> None:
        self.settings, self._lane = settings, lane
        spec = describe_network(settings, info.observation, len(info.action_names))
        layout = Layout(
            observation=spec.observation,
            stack=protocol.pixels.stack if protocol.pixels else 1,
            size=min(settings.replay_size, settings.steps),
            games=settings.games,
            n_step=settings.n_step,
            gamma=settings.gamma,
        )
        self.replay = ReplayBuffer(layout, hardware.replay_device(layout.total_bytes, device))
        self.priorities = (
            Priorities(layout.capacity, settings.priority_alpha) if settings.prioritised else None
        )
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        # The lane has one CPU thread. It would round unlike a learner with more, and be slower.
        helps = settings.overlap and settings.threads == 1 and device.type == "cpu"
        self.learner = Learner(settings, spec, device, dtype, lane if helps else None)
        (rng,) = round_generators(settings.seed, -1, 1)
        self.actor = Actor(settings, protocol, self.learner.online.copy(), self.replay, rng)
        self._chunk = max(1, CHUNK_BYTES // (settings.batch_size * layout.frame_bytes))
        self._update: Callable[[Batch], Outcome] = self.learner.update
        if device.type == "cuda":
            slots = np.zeros((1, settings.batch_size), np.int64)
            (example,) = self._batches(slots, np.ones(slots.shape), np.random.default_rng(0))
            self._update = captured_update(self.learner, example)

    def play_round(self, start: int, limit: int) -> Round:
        settings, learner = self.settings, self.learner
        end = min(
            limit,
            next_multiple(start, settings.round_steps),
            next_multiple(start, settings.target_every),
            settings.warmup if start < settings.warmup else limit,
        )
        updates = settings.updates_by(end) - settings.updates_by(start)
        acting, learning = round_generators(settings.seed, start, 2)
        if start % settings.target_every == 0:
            learner.target.load(learner.online.weights)
        self.actor.network.load(learner.online.weights)
        learner.learning_rate.fill_(settings.learning_rate_at(start))
        ready = self.replay.ready()
        slots, weights = self._sample(updates, start, learning)

        self._lane.wait_for_main()
        chunks = [slice(first, first + self._chunk) for first in range(0, updates, self._chunk)]
        prepared = [
            self._lane.submit(partial(self._batches, slots[rows], weights[rows], learning))
            for rows in chunks
        ]
        played = [
            self._lane.submit(partial(self.actor.play, first, last, acting))
            for first, last in pairwise([*range(start, end, settings.games), end])
        ]
        outcomes = [self._update(batch) for chunk in prepared for batch in chunk.result()]
        scores = [score for turn in played for score in turn.result()]

        loss_sum, q_sum, errors = self._totals(outcomes)
        self._reprioritise(slots.ravel(), errors, ready)
        return Round(
            end=end,
            scores=scores,
            updates=updates,
            loss_sum=loss_sum,
            q_sum=q_sum,
            epsilon=self.actor.epsilon_at(end),
        )

    def weights(self) -> Weights:
        return self.learner.weights()

    def state(self) -> dict[str, Any]:
        return {
            "learner": self.learner.state(),
            "replay": self.replay.state(),
            "actor": self.actor.state(),
            "priorities": self._priority_tensors(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.restore(state["learner"])
        self.replay.restore(state["replay"])
        self.actor.restore(state["actor"])
        for ours, saved in zip(self._priority_tensors(), state["priorities"], strict=True):
            ours.copy_(saved)

    def _priority_tensors(self) -> list[torch.Tensor]:
        arrays = (self.priorities.sums, self.priorities.highest) if self.priorities else ()
        return [torch.from_numpy(array) for array in arrays]

    def _sample(self, updates: int, step: int, rng: np.random.Generator) -> tuple[Slots, Doubles]:
        shape = (updates, self.settings.batch_size)
        if self.priorities is None:
            return self.replay.sample(rng, *shape), np.ones(shape)
        slots = self.priorities.sample(rng, *shape)
        return slots, self.priorities.weights(slots, self.settings.priority_beta_at(step))

    def _batches(self, slots: Slots, weights: Doubles, rng: np.random.Generator) -> list[Batch]:
        return self.learner.batches(self.replay.transitions(slots.ravel()), weights, rng)

    def _totals(self, outcomes: list[Outcome]) -> tuple[float, float, Doubles]:
        """Loss and mean Q summed over the updates, and each replayed transition's error."""
        if not outcomes:
            return 0.0, 0.0, np.zeros(0)
        loss, error, taken = (torch.stack(parts) for parts in zip(*outcomes, strict=True))
        q_sum = self.learner.online.expectation(taken).mean(dim=1).sum()
        return loss.sum().item(), q_sum.item(), error.flatten().double().cpu().numpy()

    def _reprioritise(self, replayed: Slots, errors: Doubles, before: range) -> None:
        if self.priorities is None:
            return
        replay, now = self.replay, self.replay.ready()
        self.priorities.update(replayed, errors)
        self.priorities.evict(replay.slots(range(before.start, min(before.stop, now.start))))
        self.priorities.admit(replay.slots(range(max(before.stop, now.start), now.stop)))
