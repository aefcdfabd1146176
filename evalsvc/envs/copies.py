"""Pays for a slow constructor once, where a copy of a new environment plays as a new one does."""

import io
import pickle
import time
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import cloudpickle
import numpy as np

from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.open_env import Env
from evalsvc.system.global_random import global_generators_state, keeping_global_generators

SLOW_SECONDS, PATIENCE_SECONDS = 0.005, 0.25
"""Copying is tried once a construction takes the first, and all so far have taken the second."""
TRIAL_STEPS = 32


class Copier:
    """Each call gives an environment that has never been reset."""

    def __init__(self, build: Callable[[], Env]) -> None:
        self._make, self._spent, self._tried = build, 0.0, False

    def __call__(self) -> Env:
        if self._tried:
            return self._make()
        before, started = global_generators_state(), time.perf_counter()
        env = self._make()
        seconds = time.perf_counter() - started
        self._spent += seconds
        # Those generators are seeded by episode, so such a constructor differs between episodes.
        self._tried = seconds < SLOW_SECONDS or before != global_generators_state()
        if self._tried or self._spent < PATIENCE_SECONDS:
            return env
        self._tried = True
        try:
            snapshot, started = _Snapshot(env), time.perf_counter()
            first = snapshot()
        except Exception:  # It holds a socket, a process, a lock or a pointer.
            return env
        if time.perf_counter() - started > seconds / 2:
            return env
        with suppress(Exception):  # If the fault is not the copy's, it will come again.
            if _trial(env) == _trial(first) == _trial(snapshot()):
                self._make = snapshot
        return self._make()


class _Snapshot(cloudpickle.Pickler):  # type: ignore[misc]
    """Unlike `deepcopy`, this gives each copy its own closures."""

    def __init__(self, env: Env) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._classes: list[type] = []
        self._arrays: dict[int, Any] = {}
        self.dump(env)

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, np.ndarray):
            owner = value if value.base is None else value.base
            if self._arrays.setdefault(id(owner), value) is not value:
                raise pickle.PicklingError("Copies of two views would share no memory.")
        if not isinstance(value, type):
            return None
        self._classes.append(value)
        return len(self._classes) - 1

    def __call__(self) -> Env:
        reader = _Reader(io.BytesIO(self._file.getvalue()))
        reader.classes = self._classes
        env: Env = reader.load()
        return env


class _Reader(pickle.Unpickler):
    classes: list[type]

    def persistent_load(self, number: int) -> type:
        return self.classes[number]


def _trial(env: Env) -> list[tuple[bytes, float]]:
    with keeping_global_generators(), closing(GymGame(lambda: env, TRIAL_STEPS)) as game:
        return list(islice(game.random_play(0), TRIAL_STEPS))
