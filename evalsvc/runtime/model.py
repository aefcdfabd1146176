"""A model's graphs, open in this process."""

from evalsvc.runtime.calls import ModelKey, pause
from evalsvc.runtime.session import Session, open_session, optimised_graph
from evalsvc.spec.signature import MAIN_GRAPH, Arrays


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
