"""The parts of a running server, which every route is handed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request

from evalsvc.service.jobs.queue import JobQueue
from evalsvc.service.messages import reworded
from evalsvc.service.request_tasks import RequestTasks
from evalsvc.service.run_index import RunIndex
from evalsvc.service.settings import ServerSettings
from evalsvc.store.store import Store


class ServerContext:
    def __init__(self, settings: ServerSettings, token: str) -> None:
        self.settings, self.token = settings, token
        self.store = Store(settings.db.expanduser().resolve())
        self.runs = RunIndex(self.store.db)
        self.queue = JobQueue(self.store.files / "jobs", settings, self.runs.refresh)
        self.request_tasks = RequestTasks(settings)

    def reworded(self, message: str, page: bool = True) -> str:
        return reworded(message, self.store.db, page)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.store.check()
        with self.runs.following(), self.queue.running():
            yield


async def _context(request: Request) -> ServerContext:
    context: ServerContext = request.app.state.context
    return context


Server = Annotated[ServerContext, Depends(_context)]
