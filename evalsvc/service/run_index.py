"""The list of runs, held in memory so that listings neither wait for the store nor lock it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, create_model

from evalsvc.api.runs import RunRow, VerdictRow, latest_verdicts, list_runs, take_in
from evalsvc.service.fields import Offset, RequestFields
from evalsvc.spec.base import Frozen
from evalsvc.spec.results.verdict import Outcome
from evalsvc.system.errors import EvalsvcError

REFRESH_SECONDS = 1.0

Text = Annotated[str, Field(max_length=200)]
Order = Literal["newest", "score", "step"]
_SORT_KEYS: dict[Order, Callable[[RunRow], Any]] = {
    "newest": attrgetter("created_at"),
    "score": attrgetter("score_mean"),
    "step": lambda row: row.train_steps or 0,
}
_ROW_FIELDS: dict[str, Any] = dict.fromkeys(VerdictRow._fields, (str | None, None))
_ROW_FIELDS |= RunRow.__annotations__
RunSummary = create_model("RunSummary", **_ROW_FIELDS)

log = logging.getLogger("evalsvc")


class RunFilter(RequestFields):
    env: Text = Field(default="", description="Part of the env id, in any case")
    algorithm: Text = Field(default="", description="The whole name, in any case")
    path: Text = Field(default="", description="Part of the checkpoint's path, in any case")
    tag: Text = Field(default="", description="Part of a tag's KEY=VALUE, in any case")
    verdict: Outcome | Literal["", "any"] = Field(default="", description="Of the run's gate")
    order: Order = Field(
        default="newest",
        description="Largest first; score leaves out runs that a gate stopped early",
    )
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    offset: Offset = 0

    def wanted_parts(self) -> dict[str, str]:
        """By the name of a `Searchable`'s field, the text that it must hold."""
        parts = {name: getattr(self, name).strip().lower() for name in Searchable._fields[1:]}
        parts["algorithm"] = parts["algorithm"] and f"<{parts['algorithm']}>"
        return parts


class PageFilter(RunFilter):
    """People type part of a name, and their links pick up parameters that are not ours."""

    model_config = ConfigDict(extra="ignore")

    def wanted_parts(self) -> dict[str, str]:
        return super().wanted_parts() | {"algorithm": self.algorithm.strip().lower()}


class Searchable(NamedTuple):
    """A run, and its text in lower case."""

    row: RunRow
    env: str
    algorithm: str
    """Between < and >, so that a whole name can be asked for."""
    path: str
    tag: str
    verdict: str


class RunPage(Frozen):
    total: int = Field(description="The runs that match, on all pages")
    runs: list[RunSummary]


class RunIndex:
    def __init__(self, db: Path) -> None:
        self._db = db
        self._lock = threading.Lock()
        self._loaded_from: object = None
        self._complaint = ""
        self._orders: dict[str, list[Searchable]] = {}
        self.verdicts: dict[str, VerdictRow] = {}
        self.rows: dict[str, RunRow] = {}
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
                    self.verdicts = latest_verdicts(self._db)
                    self._replace(list_runs(self._db))
                    self._loaded_from = version
                self._complaint = ""
            except (EvalsvcError, OSError) as error:
                if str(error) != self._complaint:
                    self._complaint = str(error)
                    log.warning("The list of runs may be out of date. %s", error)

    def page(self, wanted: RunFilter) -> RunPage:
        entries = self._orders[wanted.order]
        for name, part in wanted.wanted_parts().items():
            if part:
                entries = [entry for entry in entries if part in getattr(entry, name)]
        shown = entries[wanted.offset : wanted.offset + wanted.limit]
        return RunPage(total=len(entries), runs=[self._summary(entry.row) for entry in shown])

    def _summary(self, row: RunRow) -> dict[str, Any]:
        verdict = self.verdicts.get(row.run_id)
        fields = row._asdict() | {"created_at": row.created_at.replace(tzinfo=UTC)}
        return fields | (verdict._asdict() if verdict else {})

    def _replace(self, rows: list[RunRow]) -> None:
        entries = [self._searchable(row) for row in rows]
        orders = {
            order: sorted(entries, key=lambda entry: key(entry.row), reverse=True)
            for order, key in _SORT_KEYS.items()
        }
        orders["score"] = [entry for entry in orders["score"] if not entry.row.stopped_early]
        self._orders = dict(orders.items())
        self.rows = {row.run_id: row for row in rows}

    def _searchable(self, row: RunRow) -> Searchable:
        tags = "\n".join(map("=".join, row.tags.items()))
        verdict = self.verdicts.get(row.run_id)
        outcome = f"any {verdict.outcome}" if verdict else ""
        texts = (row.env_id, f"<{row.algorithm or ''}>", row.path, tags, outcome)
        return Searchable(row, *(text.lower() for text in texts))

    def _file_version(self) -> object:
        files = (self._db, self._db.with_name(f"{self._db.name}.wal"))
        return [(file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists()]
