"""A worker process: it plays the seeds that the scheduler sends, and answers its calls."""

import gc
import pickle
import select
import time
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from evalsvc.agents.search import unrolled
from evalsvc.envs.make import make_game
from evalsvc.rollout.batch import Batch
from evalsvc.rollout.episode import LiveEpisode
from evalsvc.rollout.games import GamePool
from evalsvc.rollout.gpu_server import GROUPS, MODELS_KEPT, GpuServer, Link, ServedModel
from evalsvc.rollout.pool import READY, Rollout
from evalsvc.rollout.shards import write_shard
from evalsvc.runtime.calls import ModelKey, finish
from evalsvc.runtime.model import OpenModel
from evalsvc.spec.signature import MAIN_GRAPH, Arrays, split, stack
from evalsvc.system.child_process import Channel, Target

REPORT_SECONDS, ENDED_SECONDS = 0.25, 0.01
"""Steps are reported this often, and ended episodes no more often than this."""


def worker_targets(workers: int, served_provider: str | None) -> list[Target]:
    """The workers; then, if models on `served_provider` are to run in one process, that server."""
    cv2.setNumThreads(0)
    gc.freeze()
    if served_provider is None:
        return [lambda parent: Worker().serve(parent)] * workers
    links = [Link() for _ in range(workers)]
    targets: list[Target] = [Worker(link, served_provider).serve for link in links]
    return [*targets, lambda _: GpuServer(links).serve()]


class Worker:
    """Keeps its latest models and games warm. The scheduler may call any public method."""

    def __init__(self, link: Link | None = None, served_provider: str | None = None) -> None:
        self._link, self._served_provider = link, served_provider
        self._models = lru_cache(MODELS_KEPT)(self._open)
        self._games = lru_cache(MODELS_KEPT)(GamePool)

    def model(self, rollout: Rollout) -> OpenModel | ServedModel:
        return self._models(rollout.model_key)

    def games(self, rollout: Rollout) -> GamePool:
        return self._games(rollout.protocol, rollout.env_factory, rollout.past_limit)

    def infer(self, rollout: Rollout, inputs: Arrays) -> Arrays:
        return finish(rollout.policy.outputs(self.model(rollout), inputs))

    def unroll(self, rollout: Rollout, inputs: Arrays, actions: NDArray[np.int64]) -> Arrays:
        return finish(unrolled(self.model(rollout), inputs, actions))

    def latencies(self, rollout: Rollout, inputs: Arrays, repeats: int) -> list[float]:
        """The seconds that each state takes alone."""
        model, seconds = self.model(rollout), []
        for state in split(inputs | rollout.signature.completed(inputs), 1) * repeats:
            start = time.perf_counter()
            finish(rollout.policy.outputs(model, state))
            seconds.append(time.perf_counter() - start)
        return seconds

    def latencies_in_play(self, rollout: Rollout, seed: int, most: int) -> list[float]:
        """Of a function, which takes the environment's own observations, in their order."""
        model, seconds = self.model(rollout), list[float]()
        with closing(make_game(rollout.protocol, rollout.env_factory)) as game:
            episode = LiveEpisode(rollout, game, seed)
            while not episode.over and len(seconds) < most:
                inputs, start = stack([game.inputs | episode.state.inputs]), time.perf_counter()
                actions, _ = finish(rollout.policy.decide(model, inputs, [episode.state]))
                seconds.append(time.perf_counter() - start)
                episode.advance((actions.item(), b"", b""))
        return seconds

    def optimised(self, rollout: Rollout) -> bytes:
        return self.model(rollout).optimised()

    def open_on_gpu(self, rollout: Rollout, games: int) -> None:
        """Loads that many games while the server opens the model."""
        assert self._link
        self._link.ask("open", rollout.model_key, MAIN_GRAPH)
        self.games(rollout).load(games)
        self._link.answer()

    def vram(self, rollout: Rollout) -> dict[str, Any]:
        assert self._link
        self._link.ask("vram", rollout.model_key)
        return dict(self._link.answer())

    def serve(self, parent: Channel) -> None:
        inbox = select.poll()
        inbox.register(parent, select.POLLIN)
        batch, folder, reported_at, ended = None, Path(), 0.0, []
        while True:
            while not (batch and batch.unfinished) or inbox.poll(0):
                order, details = parent.receive()
                if order == "call":
                    parent.send((READY, None))
                    parent.send(("result", parent.receive()(self)))
                elif order == "rollout":
                    rollout, folder = pickle.loads(details)
                    model = self.model(rollout)
                    groups = GROUPS if isinstance(model, ServedModel) else 1
                    batch = Batch(rollout, model, self.games(rollout), groups)
                elif batch:
                    batch.add(details)
            for seed, shard in batch.advance():
                write_shard(folder, seed, shard)
                ended.append(seed)
            wait = ENDED_SECONDS if ended else REPORT_SECONDS
            if not batch.unfinished or time.monotonic() - reported_at > wait:
                parent.send_bytes(pickle.dumps(("played", (ended, batch.steps))))
                batch.steps, reported_at, ended = 0, time.monotonic(), []

    def _open(self, key: ModelKey) -> OpenModel | ServedModel:
        if self._link and key.provider == self._served_provider:
            return ServedModel(self._link, key)
        return OpenModel(key)
