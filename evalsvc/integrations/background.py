"""Evaluates saved models in another process, so that a training loop shares no lock with it."""

import gc
import os
import pickle
import select
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from evalsvc.envs.catalog import describe_env
from evalsvc.envs.identity import is_stock
from evalsvc.envs.registry import is_atari
from evalsvc.live.model import SavedModel
from evalsvc.spec.atari import Pixels
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings
from evalsvc.spec.results.run import Run
from evalsvc.system.child_process import Channel, pickled, start_child

MOST_WAITING = 16
NICENESS = 5
"""Training comes first, and once it waits, evaluation has every core."""
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class BackgroundEvaluator:
    """Models wait on disk, and results come in their order. The workers stay warm."""

    def __init__(self, options: EvaluateOptions, first: SavedModel) -> None:
        """`first` is only read, so that bad settings are refused before much has been trained."""
        spec, factory, maker = gym.registry.get(options.env or ""), options.env_factory, None
        if callable(factory) or (not factory and spec and not (is_stock(spec) or is_atari(spec))):
            # The child imports the user's modules anew too. The maker brings it their values.
            play = PlaySettings(env=options.env, env_kwargs=options.env_kwargs)
            maker = describe_env(play, Pixels(), factory).maker
        self._waiting, self._count, self._open = deque[Path](), 0, ExitStack()
        self._folder = Path(self._open.enter_context(TemporaryDirectory()))
        serve = partial(_serve, maker, options, spec)
        self._child = self._open.enter_context(start_child(serve, ONE_THREAD)).children[0]
        self._ready = select.poll()  # asked at each step; a connection's own poll is far slower
        self._ready.register(self._child, select.POLLIN)
        self.submit(first, None)

    def submit(self, model: SavedModel, step: int | None) -> None:
        self._count += 1
        (file := self._folder / str(self._count)).write_bytes(pickled(model))
        self._waiting.append(file)
        self._child.send((file, step))

    def results(self, *, wait: bool = False) -> Iterator[tuple[Run, SavedModel]]:
        """Those that are ready, or with `wait` all. It also waits once it is far behind."""
        while self._waiting and (wait or len(self._waiting) > MOST_WAITING or self._ready.poll(0)):
            file, run = self._waiting.popleft(), self._child.receive()
            model = pickle.loads(file.read_bytes())
            file.unlink()
            if run:
                yield run, model

    def close(self) -> None:
        self._open.close()


def _serve(_maker: object, options: EvaluateOptions, env: EnvSpec | None, parent: Channel) -> None:
    """Does its own importing, which would cost the training process most of a second."""
    os.nice(NICENESS)
    gc.set_threshold(100_000)  # at the default, collecting is a fifth of importing torch
    from evalsvc.evaluation.play import preload_reference
    from evalsvc.evaluation.prepare import prepare
    from evalsvc.evaluation.reading import read_agent
    from evalsvc.evaluation.record import record
    from evalsvc.rollout.open_pool import open_pool
    from evalsvc.store.store import Store

    if env:  # the training script may have registered it
        gym.registry[env.id] = env
    (store := Store(options.db, options.evidence)).check()
    with open_pool(options) as pool:
        while True:
            file, step = parent.receive()
            model, run = pickle.loads(file.read_bytes()), None
            if step is None:
                preload_reference(read_agent(model, options), pool)
            else:
                stepped = options.model_copy(update={"step": step})
                run = record(prepare(model, stepped, store, pool), options.seeds, store)
            parent.send(run)
