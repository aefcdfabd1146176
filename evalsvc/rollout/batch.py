"""The rollout loop: several episodes at once, so that their states share each call of the model."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from evalsvc.agents.policy import Model
from evalsvc.envs.game import episode_fault
from evalsvc.rollout.episode import Decision, Layout, LiveEpisode
from evalsvc.rollout.games import GamePool
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.shards import encode_shard
from evalsvc.runtime.calls import pause
from evalsvc.spec.episode import RECORDED_OUTPUTS, Floats
from evalsvc.spec.signature import Arrays
from evalsvc.system.errors import BadInput

MAX_REMEMBERED_RUN = 64
"""Steps that one episode may take from remembered decisions before the others get their turn."""
REMEMBERED_BYTES, ENTRY_OVERHEAD_BYTES = 16 << 20, 300


class Batch:
    """One worker's episodes of one rollout.

    With two groups, one steps its games while the other's states are on the GPU.
    """

    def __init__(self, rollout: Rollout, model: Model, games: GamePool, groups: int) -> None:
        self._rollout, self._policy, self._model, self._games = (
            rollout,
            rollout.policy,
            model,
            games,
        )
        self._waiting: deque[int] = deque()
        self._groups: list[list[LiveEpisode]] = [[] for _ in range(groups)]
        self._loops = [self._play(group) for group in self._groups]
        self._ended: list[LiveEpisode] = []
        self._layout: Layout = {}
        self._remembered: dict[bytes, Decision] = {}
        """A stateless policy's recent decisions, by observation, which make a stall cheap."""
        self.unfinished = self.steps = 0
        self.advance()

    def add(self, seeds: Sequence[int]) -> None:
        if not self.unfinished:
            self._games.begin(seeds)
        self._waiting.extend(seeds)
        self.unfinished += len(seeds)

    def advance(self) -> list[tuple[int, bytes]]:
        """Play each group on to its next call of the model; gives the ended seeds and shards."""
        for loop in self._loops:
            loop.send(None)
        if not self._ended:
            return []
        ended, self._ended = self._ended, []
        if self._games.were_mixed():
            self._restart(ended)
            return []
        self.unfinished -= len(ended)
        return [(episode.seed, encode_shard(*episode.finish(self._layout))) for episode in ended]

    async def _play(self, live: list[LiveEpisode]) -> None:
        while True:
            self._fill(live)
            if live:
                self._step(live, await self._decide(live))
            if not live:  # A function awaits no model, so only this lets its episodes be saved.
                await pause()

    def _fill(self, live: list[LiveEpisode]) -> None:
        most = 1 if self._policy.one_at_a_time else self._games.most_at_once
        while self._waiting and sum(map(len, self._groups)) < most:
            if len(live) >= math.ceil(self.unfinished / len(self._groups)):
                return
            live.append(LiveEpisode(self._rollout, self._games.take(), self._waiting.popleft()))

    async def _decide(self, live: list[LiveEpisode]) -> list[Decision]:
        first, states = live[0], [episode.state for episode in live]
        inputs = {
            name: np.array([episode.game.inputs[name] for episode in live])
            for name in first.game.inputs
        }
        _refuse_nan(inputs, live)
        for name in first.state.inputs:
            inputs[name] = np.array([state.inputs[name] for state in states])
        actions, outputs = await self._policy.decide(self._model, inputs, states)
        if not self._layout:
            self._layout = {
                name: outputs[name].shape[1:] for name in RECORDED_OUTPUTS if name in outputs
            }
        values = np.concatenate([outputs[name] for name in self._layout], axis=1, dtype=np.float32)
        if not np.isfinite(values).all():
            episode = live[int(np.isfinite(values).all(axis=1).argmin())]
            raise BadInput(
                f"The network gave a value that is NaN or infinite at step {len(episode.steps)} of "
                f"the episode with seed {episode.seed}. Check the observations and their scaling, "
                "use --precision fp32, or go back to a checkpoint from before training diverged."
            )
        distribution = outputs.get("distribution")
        distributions = [b""] * len(live) if distribution is None else _rows(distribution)
        decisions = list(zip(actions.tolist(), _rows(values), distributions, strict=True))
        if self._policy.stateless:
            entry_bytes = values[0].nbytes + len(distributions[0]) + ENTRY_OVERHEAD_BYTES
            if len(self._remembered) * entry_bytes > REMEMBERED_BYTES:
                self._remembered.clear()
            self._remembered.update(zip([episode.key for episode in live], decisions, strict=True))
        return decisions

    def _step(self, live: list[LiveEpisode], decisions: list[Decision]) -> None:
        recall, ended = self._remembered.get, []
        for episode, decision in zip(live, decisions, strict=True):
            episode.advance(decision)
            run = 1
            while not episode.over and run < MAX_REMEMBERED_RUN:
                if (known := recall(episode.key)) is None:
                    break
                episode.advance(known)
                run += 1
            self.steps += run
            if episode.over:
                ended.append(episode)
        for episode in ended:
            live.remove(episode)
            self._games.give_back(episode.game)
        self._ended += ended

    def _restart(self, ended: list[LiveEpisode]) -> None:
        for loop in self._loops:
            loop.close()
        begun = [*ended, *(episode for group in self._groups for episode in group)]
        self._waiting.extendleft(episode.seed for episode in begun)
        for episode in begun:
            episode.game.close()
        self._groups = [[]]
        self._loops = [self._play(self._groups[0])]


def _refuse_nan(inputs: Arrays, live: list[LiveEpisode]) -> None:
    """A ReLU can turn NaN into 0, so the outputs need not show it."""
    for array in inputs.values():
        if array.dtype.kind == "f" and math.isnan(array.max()):
            episode = live[int(np.isnan(array).reshape(len(live), -1).any(axis=1).argmax())]
            raise episode_fault(
                "gave an observation with NaN", episode.seed, len(episode.steps) - 1
            )


def _rows(array: Floats) -> list[bytes]:
    rows: list[bytes] = array.reshape(len(array), -1).view(f"V{array[0].nbytes}").ravel().tolist()
    return rows
