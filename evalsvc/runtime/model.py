"""A model's graphs, open in this process."""

import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsvc.runtime.session import Session, open_session, optimised_graph
from evalsvc.spec.signature import MAIN_GRAPH, Arrays


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Lets the worker turn to its other episodes. There is no event loop: it resumes us itself."""
    yield


def finish[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run it to its end, with nothing else to do at its pauses."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        result: Result = end.value
        return result


@dataclass(frozen=True, slots=True)
class ModelKey:
    """All that decides a model's sessions. Its file is named by its hash."""

    path: Path
    provider: str
    tf32: bool = False


class OpenModel:
    def __init__(self, key: ModelKey, *, fixed_batch: bool = False) -> None:
        self._key, self._fixed_batch = key, fixed_batch
        self._sessions: dict[str, Session] = {}

    def session(self, graph: str = MAIN_GRAPH) -> Session:
        if graph not in self._sessions:
            key = self._key
            self._sessions[graph] = open_session(
                key.path, key.provider, graph, fixed_batch=self._fixed_batch, tf32=key.tf32
            )
        return self._sessions[graph]

    async def run(self, inputs: Arrays, graph: str = MAIN_GRAPH) -> Arrays:
        if graph == MAIN_GRAPH:  # once a step is enough, and a search calls its other graph often
            await pause()
        return self.session(graph).run(inputs)

    def optimised(self) -> bytes:
        return optimised_graph(self._key.path, self._key.provider, self._key.tf32)

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
