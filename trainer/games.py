"""Several games played side by side, in this process or shared between worker processes.

The caller supplies every seed and action, so the number of workers changes no result.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from evalsvc_trainer.episodes import TrainingEpisode
from numpy.typing import NDArray

from evalsvc.envs.maker import env_maker
from evalsvc.envs.watched import STEP_TIMEOUT, receive_watching
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.protocol import Protocol
from evalsvc.system.child_process import Channel, Child, Children, pickled
from evalsvc.system.user_code import Code

MOST_OWN_ENV_WORKERS = 4

Replies = dict[int, tuple[Any, NDArray[Any]]]
"""By game: what the method returned, and the observation after it, valid until the next call."""
Games = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], Replies]
"""Calls a method of `TrainingEpisode` on some of the games, with the arguments given for each."""


@contextmanager
def open_games(
    protocol: Protocol, count: int, workers: int, step_timeout: float = STEP_TIMEOUT
) -> Iterator[Games]:
    """With no workers, a stock game is played in this process. The user's own is watched."""
    if maker := env_maker(protocol, None):
        workers = max(1, workers, min(count, usable_cores() - 1, MOST_OWN_ENV_WORKERS))
    if not workers:
        yield _local_games(protocol, range(count))
        return
    targets = [
        partial(_serve, protocol, range(first, count, workers), pickled(maker))
        for first in range(workers)
    ]
    with Children(partial(list, targets), workers, {"OPENBLAS_NUM_THREADS": "1"}) as pool:

        def call(method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> Replies:
            shares: dict[Child, dict[int, tuple[Any, ...]]] = {}
            for game, given in arguments.items():
                shares.setdefault(pool.children[game % workers], {})[game] = given
            for worker, share in shares.items():
                worker.send((method, share))
            found: Replies = {}
            for worker in shares:
                found |= receive_watching(worker, step_timeout)
            return {game: found[game] for game in arguments}

        yield call


def _local_games(protocol: Protocol, numbers: range, maker: Code | None = None) -> Games:
    episodes = {game: TrainingEpisode(protocol, maker) for game in numbers}
    return lambda method, arguments: {
        game: (method(episodes[game], *given), episodes[game].game.observation)
        for game, given in arguments.items()
    }


def _serve(protocol: Protocol, numbers: range, maker: bytes, parent: Channel) -> None:
    """The maker is unpickled here, so that the launcher imports none of the user's code."""
    games = _local_games(protocol, numbers, pickle.loads(maker))
    while True:
        parent.send(games(*parent.receive()))
