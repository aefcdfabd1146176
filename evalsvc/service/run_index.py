"""The list of runs, held in memory so that listings neither wait for the store nor lock it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from evalsvc.api.runs import RunRow, list_runs, take_in
from evalsvc.service.fields import RequestFields
from evalsvc.spec.base import Frozen
from evalsvc.system.errors import EvalsvcError

REFRESH_SECONDS = 1.0

Text = Annotated[str, Field(max_length=200)]
Order = Literal["newest", "score", "step"]
_SORT_KEYS: dict[Order, Callable[[RunRow], Any]] = {
    "newest": attrgetter("created_at"),
    "score": attrgetter("score_mean"),
    "step": lambda row: row.train_steps or 0,
}
_ROW_FIELDS: dict[str, Any] = dict(RunRow.__annotations__)
RunSummary = create_model("RunSummary", **_ROW_FIELDS)

log = logging.getLogger("evalsvc")


class RunFilter(RequestFields):
    env: Text = Field(default="", description="Part of the env id, in any case")
    algorithm: Text = Field(default="", description="The whole name, in any case")
    path: Text = Field(default="", description="Part of the checkpoint's path, in any case")
    order: Order = Field(
        default="newest",
        description="Largest first; score leaves out runs that a gate stopped early",
    )
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0


class RunPage(Frozen):
    total: int = Field(description="The runs that match, on all pages")
    runs: list[RunSummary]


class RunIndex:
    def __init__(self, db: Path) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._loaded_from: object = None
        self._complaint = ""
        self._orders: dict[str, list[tuple[str, str, str, RunRow]]] = {}
        self._replace([])

    @contextmanager
    def following(self) -> Iterator[None]:
        """Keep up with what any program stores, and take in results that wait."""
        stop = threading.Event()

        def follow() -> None:
            while not stop.wait(REFRESH_SECONDS):
                self.refresh()

        self.refresh()
        follower = threading.Thread(target=follow)
        follower.start()
        try:
            yield
        finally:
            stop.set()
            follower.join()

    def refresh(self) -> None:
        """While the store cannot be read, the last list stands."""
        with self._lock:
            try:
                take_in(self._db)
                if (version := self._file_version()) != self._loaded_from:
                    self._replace(list_runs(self._db))
                    self._loaded_from = version
                self._complaint = ""
            except (EvalsvcError, OSError) as error:
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning("The list of runs may be out of date. %s", error)

    def page(self, wanted: RunFilter) -> RunPage:
        entries = self._orders[wanted.order]
        if env := wanted.env.strip().lower():
            entries = [entry for entry in entries if env in entry[0]]
        if algorithm := wanted.algorithm.strip().lower():
            entries = [entry for entry in entries if algorithm == entry[1]]
        if path := wanted.path.strip().lower():
            entries = [entry for entry in entries if path in entry[2]]
        shown = entries[wanted.offset : wanted.offset + wanted.limit]
        runs = [
            row._asdict() | {"created_at": row.created_at.replace(tzinfo=UTC)} for *_, row in shown
        ]
        return RunPage(total=len(entries), runs=runs)

    def _replace(self, rows: list[RunRow]) -> None:
        entries = [
            (row.env_id.lower(), (row.algorithm or "").lower(), row.path.lower(), row)
            for row in rows
        ]
        orders = {
            order: sorted(entries, key=lambda entry: key(entry[3]), reverse=True)
            for order, key in _SORT_KEYS.items()
        }
        orders["score"] = [entry for entry in orders["score"] if not entry[3].stopped_early]
        self._orders = dict(orders.items())

    def _file_version(self) -> object:
        files = (self._db, self._db.with_name(f"{self._db.name}.wal"))
        return [(file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()]
