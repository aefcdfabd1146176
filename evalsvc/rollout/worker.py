"""The worker processes. One interpreter imports the libraries, then forks them all.

Run as `python -m evalsvc.rollout.worker FED_PROVIDER FD...`, with one socket a worker. Each ends
when its socket closes, so none outlives a killed parent.
"""

import gc
import os
import select
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cv2

from evalsvc.rollout.feeder import FedSession, feed
from evalsvc.rollout.player import Player, own_session
from evalsvc.rollout.pool import Rollout
from evalsvc.rollout.shards import write_shard
from evalsvc.runtime.session import Session
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

REPORT_SECONDS = 0.25


def serve(parent: Connection, feeder: Connection, fed_provider: str) -> None:
    def opener(model: Path, provider: str) -> Session:
        if provider == fed_provider:
            return FedSession(feeder, model, provider)
        return own_session(model, provider)

    player = Player(opener)
    while True:
        order, *details = parent.recv()
        try:
            if order == "open":
                player.session(*details)
                parent.send(None)
            elif order == "infer":
                parent.send(player.infer(*details))
            elif order == "call":
                parent.send(details[0](player))
            elif order == "play":
                _play(parent, player, *details)
        except (EOFError, ConnectionError):
            raise
        except Exception as error:
            parent.send(_explained(error))


def _play(parent: Connection, player: Player, rollout: Rollout, folder: Path) -> None:
    """Play the seeds that arrive, reporting (ended seeds, steps), until told `rest`."""
    table = player.table(rollout)
    inbox = select.poll()
    inbox.register(parent, select.POLLIN)
    reported_at = time.monotonic()
    while True:
        while not table.live or inbox.poll(0):
            order, *seeds = parent.recv()
            if order == "rest":
                return
            for seed in seeds:
                table.deal(seed)
        ended = table.play_round()
        for seed, shard in ended:
            try:
                write_shard(folder, seed, shard)
            except OSError as error:
                raise MachineError(
                    f"Cannot save an episode in {folder}: {error.strerror}. Free some space or "
                    "choose another --db, then run again; finished episodes are kept."
                ) from None
        if ended or time.monotonic() - reported_at > REPORT_SECONDS:
            parent.send(([seed for seed, _ in ended], table.steps))
            table.steps, reported_at = 0, time.monotonic()


def _explained(error: Exception) -> EvalsvcError:
    if isinstance(error, EvalsvcError):
        return error
    if isinstance(error, MemoryError):
        return MachineError("A worker ran out of memory. Use fewer --workers.")
    return BadInput(
        f"An episode failed with {type(error).__name__}: {error}. "
        "Check that the environment runs by itself and gives what the network expects."
    )


def _fork(work: Callable[[], None], keep: list[Connection], every: list[Connection]) -> None:
    if os.fork():
        return
    for connection in every:
        if connection not in keep:
            connection.close()
    try:
        work()
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)


def main(fed_provider: str, *descriptors: str) -> None:
    cv2.setNumThreads(0)
    gc.freeze()
    parents = [Connection(int(descriptor)) for descriptor in descriptors]
    worker_ends, feeder_ends = map(list, zip(*(Pipe() for _ in parents), strict=True))
    every = [*parents, *worker_ends, *feeder_ends]
    for parent, feeder in zip(parents, worker_ends, strict=True):
        _fork(partial(serve, parent, feeder, fed_provider), [parent, feeder], every)
    if fed_provider:
        _fork(partial(feed, feeder_ends), feeder_ends, every)
    for connection in every:
        connection.close()
    for _ in range(len(parents) + bool(fed_provider)):
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
