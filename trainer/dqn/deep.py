"""A round of the DQN family, the same on the CPU and on CUDA.

Training goes in rounds. In each, the actor plays with the weights that the round began with, and
the learner replays what was known when it began. Neither reads what the other writes until the
round ends, so they can run side by side and still give one result. On the CPU the actor has a
thread for that. On CUDA the round's updates are launched first, and it plays while they run.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.actor import Actor
from evalsvc_trainer.dqn.architecture import describe_network, normalised
from evalsvc_trainer.dqn.background import BackgroundThread
from evalsvc_trainer.dqn.learner import Learner, Minibatches, Outcome
from evalsvc_trainer.dqn.priorities import Doubles, Priorities, Slots
from evalsvc_trainer.dqn.replay import Layout, ReplayBuffer
from evalsvc_trainer.games import Games, open_games
from evalsvc_trainer.method import Round, next_multiple, round_generators
from evalsvc_trainer.settings import DeepSettings

from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.spec.protocol import Protocol

CHUNK_BYTES = {"cpu": 1 << 15, "cuda": 1 << 22}
"""Updates are prepared and launched by about this much of frames: in Atari, one update or 18."""
MAX_UPDATES_IN_A_GRAPH = 32


def round_end(settings: DeepSettings, start: int, limit: int) -> int:
    """No round spans a copy to the target net, or the end of the warm-up."""
    return min(
        limit,
        next_multiple(start, settings.round_steps),
        next_multiple(start, settings.target_every),
        settings.warmup if start < settings.warmup else limit,
    )


def warn_if_all_warm_up(settings: DeepSettings) -> None:
    if not settings.updates_by(settings.steps):
        logging.getLogger("evalsvc").warning(
            "The run ends within its warm-up of %s steps, so it will learn nothing. "
            "Raise --steps, or use --set warmup=N.",
            settings.warmup,
        )


@contextmanager
def deep_method(
    settings: DeepSettings, protocol: Protocol, info: EnvInfo, device: str
) -> Iterator["DeepQ"]:
    warn_if_all_warm_up(settings)
    workers = hardware.game_workers(settings, protocol, device)
    threaded = settings.overlap and device == "cpu"
    with (
        open_games(protocol, settings.games, workers, settings.step_timeout) as games,
        hardware.tuned_torch(settings.threads),
        closing(BackgroundThread()) if threaded else nullcontext() as background,
    ):
        yield DeepQ(settings, protocol, info, torch.device(device), games, background)


class DeepQ:
    def __init__(
        self,
        settings: DeepSettings,
        protocol: Protocol,
        info: EnvInfo,
        device: torch.device,
        games: Games,
        background: BackgroundThread | None,
    ) -> None:
        self.settings, self._background = settings, background
        spec = describe_network(settings, info.observation, len(info.action_names))
        layout = Layout(
            observation=spec.observation,
            stack=protocol.pixels.stack if protocol.pixels else 1,
            size=min(settings.replay_size, settings.steps),
            games=settings.games,
            n_step=settings.n_step,
            gamma=settings.gamma,
            masked_actions=spec.actions * settings.action_mask,
        )
        self.replay = ReplayBuffer(layout, hardware.replay_device(layout.total_bytes, device))
        self.priorities = (
            Priorities(layout.capacity, settings.priority_alpha) if settings.prioritised else None
        )
        dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        # The background has one thread. It would round unlike a learner with more, and be slower.
        helper = background if settings.threads == 1 else None
        self.learner = Learner(settings, spec, device, dtype, helper)
        (rng,) = round_generators(settings.seed, -1, 1)
        self.actor = Actor(settings, games, self.learner.online.copy(), self.replay, rng)
        self._chunk = max(1, CHUNK_BYTES[device.type] // (settings.batch_size * layout.frame_bytes))
        if device.type == "cuda":
            self._chunk = min(self._chunk, MAX_UPDATES_IN_A_GRAPH)

    def play_round(self, start: int, limit: int) -> Round:
        settings, learner = self.settings, self.learner
        end = round_end(settings, start, limit)
        updates = settings.updates_by(end) - settings.updates_by(start)
        acting, learning = round_generators(settings.seed, start, 2)
        if start % settings.target_every == 0:
            learner.target.load(learner.online.weights)
        self.actor.load(learner.online.weights)
        learner.learning_rate.fill_(settings.learning_rate_at(start))
        ready = self.replay.ready()
        slots, weights = self._sample(updates, start, learning)

        self.replay.flush()
        chunks = [slice(first, first + self._chunk) for first in range(0, updates, self._chunk)]
        prepared = [
            self._schedule(partial(self._batch, slots[rows], weights[rows], learning))
            for rows in chunks
        ]
        played = [
            self._schedule(partial(self.actor.play, first, last, acting))
            for first, last in pairwise([*range(start, end, settings.games), end])
        ]
        outcomes = [learner.update(batch()) for batch in prepared]
        scores = [score for turn in played for score in turn()]

        if settings.averaging_steps:
            learner.average.lerp_(learner.online.weights, settings.averaging_share(start, end))
        if end == settings.warmup and settings.normalise:
            seen = self.replay.frames()
            self._scale_inputs(normalised(learner.online.spec.observation, seen, reach=1))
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
            "observation": self.learner.online.spec.observation.model_dump(mode="json"),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.restore(state["learner"])
        self.replay.restore(state["replay"])
        self.actor.restore(state["actor"])
        for ours, saved in zip(self._priority_tensors(), state["priorities"], strict=True):
            ours.copy_(saved)
        if self.settings.normalise:
            self._scale_inputs(Observation.model_validate(state["observation"]))

    def _scale_inputs(self, observation: Observation) -> None:
        for network in (self.learner.online, self.learner.target, self.actor.network):
            network.spec = network.spec.model_copy(update={"observation": observation})

    def _priority_tensors(self) -> list[torch.Tensor]:
        arrays = (self.priorities.sums, self.priorities.highest) if self.priorities else ()
        return [torch.from_numpy(array) for array in arrays]

    def _sample(self, updates: int, step: int, rng: np.random.Generator) -> tuple[Slots, Doubles]:
        shape = (updates, self.settings.batch_size)
        if self.priorities is None:
            return self.replay.sample(rng, *shape), np.ones(shape)
        slots = self.priorities.sample(rng, *shape)
        return slots, self.priorities.weights(slots, self.settings.priority_beta_at(step))

    def _schedule[Result](self, job: Callable[[], Result]) -> Callable[[], Result]:
        """Gives the job's result when called. With no background thread, it runs only then."""
        return self._background.submit(job).result if self._background else job

    def _batch(self, slots: Slots, weights: Doubles, rng: np.random.Generator) -> Minibatches:
        return self.learner.batch(self.replay.transitions(slots.ravel()), weights, rng)

    def _totals(self, outcomes: list[Outcome]) -> tuple[float, float, Doubles]:
        """Loss and mean Q summed over the updates, and each replayed transition's error."""
        if not outcomes:
            return 0.0, 0.0, np.zeros(0)
        loss, error, taken = (torch.cat(parts) for parts in zip(*outcomes, strict=True))
        q_sum = self.learner.online.expectation(taken).mean(dim=1).sum()
        return loss.sum().item(), q_sum.item(), error.flatten().double().cpu().numpy()

    def _reprioritise(self, replayed: Slots, errors: Doubles, before: range) -> None:
        if self.priorities is None:
            return
        replay, now = self.replay, self.replay.ready()
        self.priorities.update(replayed, errors)
        self.priorities.evict(replay.slots(range(before.start, min(before.stop, now.start))))
        self.priorities.admit(replay.slots(range(max(before.stop, now.start), now.stop)))
