"""The process's own random generators, from which a user's environment may draw."""

import gc
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import numpy as np

GLOBAL_STREAM = 3
AnyGenerator = np.random.Generator | np.random.RandomState | random.Random


def seed_global_generators(seed: int) -> None:
    """Makes their draws independent between episodes, and the same each time one is played."""
    seeds = np.random.SeedSequence([seed, GLOBAL_STREAM]).generate_state(3)
    for_numpy, for_python, for_torch = seeds.tolist()
    np.random.seed(for_numpy)
    random.seed(for_python)
    if torch := _torch_generator():
        torch.manual_seed(for_torch)


def reseed(generator: Any, seed: int | None = None) -> None:
    """In place, for whoever holds it. With no seed, from the system's entropy."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        getattr(generator, "manual_seed", generator.seed)(seed)  # torch has the first


class LastingGenerators:
    """Those that outlive an episode, as one at the top of the user's module does.

    Every worker starts with the same copy, so their episodes would repeat each other's draws.
    """

    def __init__(self) -> None:
        kinds = get_args(AnyGenerator)
        found = (one for one in gc.get_objects() if type(one) in kinds)
        self._states = [(one, pickle.dumps(one)) for one in found]

    def reseed_used(self) -> bool:
        """Gives each a stream of its own, the first time that it is seen to have drawn."""
        used = [one for one, state in self._states if pickle.dumps(one) != state]
        self._states = [pair for pair in self._states if pair[0] not in used]
        for one in used:
            reseed(one)
        return bool(used)


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """For play in the caller's own process, which may be a seeded training loop."""
    for_numpy, for_python, torch = np.random.get_state(), random.getstate(), _torch_generator()
    for_torch = torch and torch.get_state()
    try:
        yield
    finally:
        np.random.set_state(for_numpy)
        random.setstate(for_python)
        if torch:
            torch.set_state(for_torch)


def _torch_generator() -> Any:
    """None while another thread is importing torch: using it then can crash the process."""
    torch = sys.modules.get("torch")
    ready = torch and not getattr(torch.__spec__, "_initializing", False)
    return getattr(torch, "default_generator", None) if ready else None


def global_generators_state() -> object:
    state: Any = np.random.get_state()
    torch = _torch_generator()
    for_torch = torch and torch.get_state().numpy().tobytes()
    return state[1].tobytes(), state[2:], random.getstate(), for_torch
