"""A job's record: what a client is told, and what the server keeps on disk."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from evalsvc.spec.base import Frozen
from evalsvc.spec.results.selection import Selection
from evalsvc.spec.results.verdict import Outcome

JobKind = Literal["evaluation", "gate", "inspection", "selection"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]


class JobProgress(Frozen):
    done: int = Field(description="Episodes finished")
    total: int | None = Field(
        description="The most that it may play; a gate stops once it knows. Null for a selection"
    )


class Job(Frozen):
    format_version: Literal[1, 2] = 2
    job_id: str
    kind: JobKind
    checkpoint: str | None = Field(
        description="The upload, named as its run will name it. A selection's is its winner"
    )
    candidates: tuple[str, ...] = Field(default=(), description="The uploads of a selection")
    options: dict[str, Any]
    state: JobState = "queued"
    created_at: datetime
    finished_at: datetime | None = None
    crashes: int = Field(default=0, description="How often its process died and was started again")
    progress: JobProgress | None = None
    run_id: str | None = Field(default=None, description="Once done; a gate's is its candidate's")
    verdict_id: str | None = None
    outcome: Outcome | None = Field(default=None, description="A finished gate's verdict")
    message: str | None = Field(default=None, description="Why it failed, or what it found")
    draft_spec: str | None = Field(
        default=None, description="An inspection's best reading, as TOML"
    )
    selection: Selection | None = Field(default=None, description="As `evalsvc select --json`")

    @property
    def finished(self) -> bool:
        return self.state not in ("queued", "running")
