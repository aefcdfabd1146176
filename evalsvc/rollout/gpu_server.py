"""One process holds the GPU context, and batches the states that all the workers have ready.

States and outputs pass through shared memory. The socket carries only which buffer is full.
"""

import mmap
import pickle
import select
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any, cast

import numpy as np

from evalsvc.runtime.calls import ModelKey, pause
from evalsvc.runtime.gpu import VramReader, first_gpu
from evalsvc.runtime.model import OpenModel
from evalsvc.runtime.session import BoundSession
from evalsvc.spec.signature import (
    BATCH_BYTES,
    MAIN_GRAPH,
    Arrays,
    Port,
    batch_length,
    concatenate,
    split,
)
from evalsvc.system.errors import BadInput, EvalsvcError

GROUPS = 2
BUFFERS = GROUPS + 1
"""Each worker has one for each of its groups of games, and one for any other call."""
BUFFER_BYTES, ALIGNMENT = 4 * BATCH_BYTES, 64
MODELS_KEPT = 2
"""A gate alternates between a candidate and its baseline."""


@dataclass(frozen=True)
class ServedGraph:
    number: int
    rows: int
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    def lay_out(self, buffer: mmap.mmap) -> tuple[Arrays, Arrays]:
        """Its inputs and outputs in a shared buffer. Only the pages in use take memory."""
        views: tuple[Arrays, Arrays] = ({}, {})
        offset = 0
        for arrays, ports in zip(views, (self.inputs, self.outputs), strict=True):
            for name, port in ports.items():
                if offset + (size := self.rows * port.size_bytes) > BUFFER_BYTES:
                    raise BadInput(
                        f"One state takes over {BUFFER_BYTES >> 20} MiB. Use --device cpu."
                    )
                arrays[name] = np.ndarray((self.rows, *port.shape), port.dtype, buffer, offset)
                offset += -(-size // ALIGNMENT) * ALIGNMENT
        return views


class Link:
    """Between one worker and the server. Make it before they are forked."""

    def __init__(self) -> None:
        self.worker_end, self.server_end = Pipe()
        self.buffers = [mmap.mmap(-1, BUFFER_BYTES) for _ in range(BUFFERS)]
        self.free, self._answered = list(range(BUFFERS)), set[int]()

    def ask(self, question: str, *arguments: object) -> None:
        self.worker_end.send_bytes(pickle.dumps((question, *arguments)))

    def answer(self) -> Any:
        """To the last question, which was not a request to run."""
        while isinstance(reply := self._receive(), int):
            self._answered.add(reply)
        return reply[0]

    def wait_for(self, buffer: int) -> None:
        while buffer not in self._answered:
            self._answered.add(self._receive())
        self._answered.remove(buffer)

    def _receive(self) -> Any:
        if isinstance(reply := pickle.loads(self.worker_end.recv_bytes()), EvalsvcError):
            raise reply
        return reply


class ServedModel:
    """A worker's end: runs a model in the server."""

    def __init__(self, link: Link, key: ModelKey) -> None:
        self.link, self._key = link, key
        self._graph = cache(self._open)

    async def run(self, inputs: Arrays, graph: str = MAIN_GRAPH) -> Arrays:
        (served, views), link, rows = self._graph(graph), self.link, batch_length(inputs)
        if rows > served.rows:
            return concatenate([await self.run(part, graph) for part in split(inputs, served.rows)])
        shared_inputs, shared_outputs = views[buffer := link.free.pop()]
        for name, shared in shared_inputs.items():
            shared[:rows] = inputs[name]
        link.ask("run", served.number, buffer, rows)
        try:
            await pause()
        finally:
            link.wait_for(buffer)
            link.free.append(buffer)
        return {name: shared[:rows].copy() for name, shared in shared_outputs.items()}

    def optimised(self) -> bytes:
        self.link.ask("optimised", self._key)
        return cast(bytes, self.link.answer())

    def _open(self, graph: str) -> tuple[ServedGraph, list[tuple[Arrays, Arrays]]]:
        self.link.ask("open", self._key, graph)
        served = self.link.answer()
        return served, [served.lay_out(buffer) for buffer in self.link.buffers]


Request = tuple[Connection, int, int, Arrays, Arrays]
"""A worker's socket, its buffer's number, the rows filled, and the inputs and outputs there."""


class GpuServer:
    def __init__(self, links: Sequence[Link]) -> None:
        self._links = {link.server_end.fileno(): link for link in links}
        self._models: dict[ModelKey, OpenModel] = {}
        self._graphs: list[tuple[ModelKey, str, ServedGraph]] = []
        self._views = cache(lambda number, buffer: self._graphs[number][2].lay_out(buffer))
        self._vram: VramReader | None = None

    def serve(self) -> None:
        """A failure to open a model is answered. One while running it ends the server."""
        inbox = select.poll()
        for descriptor in self._links:
            inbox.register(descriptor, select.POLLIN)
        while True:
            requests: dict[int, list[Request]] = defaultdict(list)
            ready = inbox.poll()
            while ready:
                for descriptor, _ in ready:
                    self._receive(self._links[descriptor], requests)
                ready = inbox.poll(0)
            for number, waiting in requests.items():
                _run(self._session(*self._graphs[number][:2]), waiting)

    def open(self, key: ModelKey, graph: str) -> ServedGraph:
        session = self._session(key, graph)
        for known in self._graphs:
            if known[:2] == (key, graph):
                return known[2]
        served = ServedGraph(len(self._graphs), session.rows, session.inputs, session.outputs)
        self._graphs.append((key, graph, served))
        return served

    def optimised(self, key: ModelKey) -> bytes:
        return OpenModel(key).optimised()

    def vram(self, key: ModelKey) -> dict[str, Any]:
        """The fields of `Runtime`. A model's share is what closing it gives back, so it is closed.

        Nothing is freed while a model is open, so the reading before that is the peak.
        """
        self._session(key, MAIN_GRAPH)
        if self._vram is None:
            return {}
        peak, method = self._vram.read()
        self._models.pop(key).close()
        without_it = self._vram.read()[0]
        while self._models:
            self._models.popitem()[1].close()
        return {
            "peak_vram_bytes": peak,
            "vram_context_bytes": self._vram.read()[0],
            "vram_model_bytes": max(peak - without_it, 0),
            "vram_method": method,
        }

    def _receive(self, link: Link, requests: dict[int, list[Request]]) -> None:
        question, *arguments = pickle.loads(link.server_end.recv_bytes())
        if question == "run":
            number, buffer, rows = arguments
            views = self._views(number, link.buffers[buffer])
            requests[number].append((link.server_end, buffer, rows, *views))
            return
        try:
            link.server_end.send((getattr(self, question)(*arguments),))
        except EvalsvcError as error:
            link.server_end.send(error)

    def _session(self, key: ModelKey, graph: str) -> BoundSession:
        if self._vram is None and (gpu := first_gpu()):
            self._vram = VramReader(gpu)
        known = key in self._models
        self._models[key] = self._models.pop(key) if known else OpenModel(key, fixed_batch=True)
        if len(self._models) > MODELS_KEPT:
            self._models.pop(next(iter(self._models))).close()
        return cast(BoundSession, self._models[key].session(graph))


def _run(session: BoundSession, requests: list[Request]) -> None:
    """As few batches as hold them, each gathered straight into the pinned buffer."""
    while requests:
        filled, served = 0, []
        while requests and filled + requests[0][2] <= session.rows:
            served.append(request := requests.pop(0))
            _, _, rows, inputs, _ = request
            for name, staged in session.staged.items():
                staged[filled : filled + rows] = inputs[name][:rows]
            filled += rows
        session.execute(filled)
        start = 0
        for worker, buffer, rows, _, outputs in served:
            for name, result in session.results.items():
                outputs[name][:rows] = result[start : start + rows]
            start += rows
            worker.send_bytes(pickle.dumps(buffer))
