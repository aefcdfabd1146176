"""An episode in play: its game, its random draws, and all that has happened so far."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.envs.game import Game
from evalsvc.rollout.policy import Decision
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.trace import end_reason, trace_sha256
from evalsvc.spec.episode import Episode, Floats, Probes

MAX_PROBES = 24
EXPLORATION_STREAM, NOISE_STREAM = 1, 2


class LiveEpisode:
    def __init__(self, rollout: Rollout, game: Game, seed: int) -> None:
        self.game, self.seed, self._rollout = game, seed, rollout
        self._epsilon = rollout.protocol.epsilon
        # The episode's own streams, so that no draw depends on what else is being played.
        if self._epsilon:
            self._exploration = np.random.default_rng([seed, EXPLORATION_STREAM])
        if rollout.noise_size:
            self._noise = np.random.default_rng([seed, NOISE_STREAM])
        game.reset(seed)
        self.fingerprint = game.fingerprint()
        self.over = self._terminated = False
        self._steps: list[tuple[bytes, int, float, bool, bytes, bytes]] = []
        self._probes: list[NDArray[Any]] = []
        self._probe_every = 1

    def draw_noise(self) -> Floats:
        if not self._rollout.protocol.noisy:  # a model that was exported with --noisy
            return np.zeros(self._rollout.noise_size, np.float32)
        draws = self._noise.standard_normal(self._rollout.noise_size, np.float32)
        return np.asarray(np.copysign(np.sqrt(np.abs(draws)), draws))

    def advance(self, decision: Decision, actions: int) -> None:
        """Play one step on the policy's decision for the current observation."""
        action, values, distribution = decision
        game = self.game
        if len(self._steps) % self._probe_every == 0:
            self._keep_probe()
        if self._epsilon and self._exploration.random() < self._epsilon:
            action = int(self._exploration.integers(actions))
        action = game.executed(action)
        if distribution and not self._rollout.keep_distributions:
            size = len(distribution) // actions
            distribution = distribution[action * size : (action + 1) * size]
        reward, self._terminated, truncated, life_lost = game.step(action)
        self._steps.append((self.fingerprint, action, reward, life_lost, values, distribution))
        self.fingerprint = game.fingerprint()
        self.over = self._terminated or truncated

    def finish(self, actions: int) -> tuple[Episode, Probes]:
        fingerprints, taken, rewards, lives, values, distributions = zip(*self._steps, strict=True)
        steps, ending = len(taken), end_reason(self._terminated)
        table = np.frombuffer(b"".join(values), np.float32).reshape(steps, -1)
        repeated = np.ones(steps, np.bool_)
        first_seen = dict(zip(reversed(fingerprints), reversed(range(steps)), strict=True))
        repeated[list(first_seen.values())] = False
        whole = of_taken = None
        if distributions[0]:
            kept = np.frombuffer(b"".join(distributions), np.float32)
            if self._rollout.keep_distributions:
                whole = kept.reshape(steps, actions, -1)
                of_taken = whole[np.arange(steps), taken]
            else:
                of_taken = kept.reshape(steps, -1)
        episode = Episode(
            seed=self.seed,
            end_reason=ending,
            trace_sha256=trace_sha256(fingerprints, taken, rewards, ending),
            actions=np.array(taken, np.int32),
            rewards=np.array(rewards, np.float64),
            life_lost=np.array(lives, np.bool_),
            repeated=repeated,
            q=table[:, :actions],
            value=table[:, actions],
            raw_advantage=table[:, actions + 1 :] if table.shape[1] > actions + 1 else None,
            taken_distribution=of_taken,
            distribution=whole,
        )
        count = len(self._probes)
        return episode, Probes(
            observations=np.array(self._probes),
            seeds=np.full(count, self.seed),
            steps=np.arange(count) * self._probe_every,
        )

    def _keep_probe(self) -> None:
        # Halving as the episode grows keeps them evenly spaced without knowing its length.
        if len(self._probes) == MAX_PROBES:
            del self._probes[1::2]
            self._probe_every *= 2
        self._probes.append(self.game.observation.copy())
