"""Several games played side by side, in this process or shared between worker processes.

The caller supplies every seed and action, so the number of workers changes no result.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from evalsvc_trainer.episodes import TrainingEpisode
from numpy.typing import NDArray

from evalsvc.spec.protocol import Protocol
from evalsvc.system.child_process import Channel, Children

Replies = dict[int, tuple[Any, NDArray[Any]]]
"""By game: what the method returned, and the observation after it, valid until the next call."""
Games = Callable[[Callable[..., Any], Mapping[int, tuple[Any, ...]]], Replies]
"""Calls a method of `TrainingEpisode` on some of the games, with the arguments given for each."""


@contextmanager
def open_games(protocol: Protocol, count: int, workers: int) -> Iterator[Games]:
    """With no workers, the games are played in this process."""
    if not workers:
        yield _local_games(protocol, range(count))
        return
    targets = [partial(_serve, protocol, range(first, count, workers)) for first in range(workers)]
    with Children(partial(list, targets), workers, {"OPENBLAS_NUM_THREADS": "1"}) as pool:

        def call(method: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> Replies:
            shares: dict[Channel, dict[int, tuple[Any, ...]]] = {}
            for game, given in arguments.items():
                shares.setdefault(pool.children[game % workers], {})[game] = given
            for worker, share in shares.items():
                worker.send((method, share))
            found = {game: reply for worker in shares for game, reply in worker.receive().items()}
            return {game: found[game] for game in arguments}

        yield call


def _local_games(protocol: Protocol, numbers: range) -> Games:
    episodes = {game: TrainingEpisode(protocol) for game in numbers}
    return lambda method, arguments: {
        game: (method(episodes[game], *given), episodes[game].game.observation)
        for game, given in arguments.items()
    }


def _serve(protocol: Protocol, numbers: range, parent: Channel) -> None:
    games = _local_games(protocol, numbers)
    while True:
        parent.send(games(*parent.receive()))
