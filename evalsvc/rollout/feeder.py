"""One process holds the GPU context, and batches the states that every worker sends it."""

from collections import defaultdict
from functools import lru_cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import cast

from evalsvc.rollout.player import WARM_JOBS
from evalsvc.runtime.session import Arrays, concatenate, open_session
from evalsvc.system.errors import EvalsvcError


class FedSession:
    """A worker's end: runs a model in the feeder."""

    def __init__(self, feeder: Connection, model: Path, provider: str) -> None:
        self._feeder, self._model = feeder, (model, provider)
        self.run({})

    def run(self, inputs: Arrays) -> Arrays:
        self._feeder.send((self._model, inputs))
        reply: Arrays | EvalsvcError = self._feeder.recv()
        if isinstance(reply, EvalsvcError):
            raise reply
        return reply


def feed(workers: list[Connection]) -> None:
    """Serve until a worker goes. Empty inputs only ask whether the model opens."""
    sessions = lru_cache(WARM_JOBS)(partial(open_session, fixed_batch=True))
    while True:
        requests: dict[tuple[Path, str], dict[Connection, Arrays]] = defaultdict(dict)
        for worker in cast(list[Connection], wait(workers)):
            model, inputs = worker.recv()
            try:
                sessions(*model)
            except EvalsvcError as error:
                worker.send(error)
                continue
            if inputs:
                requests[model][worker] = inputs
            else:
                worker.send({})
        for model, waiting in requests.items():
            outputs = sessions(*model).run(concatenate(list(waiting.values())))
            start = 0
            for worker, inputs in waiting.items():
                stop = start + len(inputs["observation"])
                worker.send({name: array[start:stop] for name, array in outputs.items()})
                start = stop
