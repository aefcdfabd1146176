"""What has been done to each checkpoint, in brief."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Outcome, Verdict
from evalsvc.store.lookup import waiting_records
from evalsvc.store.reader import Reader
from evalsvc.system.errors import NotFound

_STORED = """
    SELECT created_at, run_id, runs.checkpoint_id, path, command, NULL
    FROM runs JOIN run_checkpoints USING (run_id)
    UNION ALL
    SELECT created_at, verdict_id, candidate_id, candidate_path, command, outcome FROM verdicts"""


class Earlier(NamedTuple):
    created_at: datetime
    record_id: str
    checkpoint_id: str
    path: str
    command: str
    outcome: Outcome | None
    """None for an evaluation."""

    @classmethod
    def of(cls, record: Run | Verdict) -> "Earlier":
        if isinstance(record, Run):
            id_, file, outcome = record.run_id, record.checkpoint, None
        else:
            id_, file, outcome = record.verdict_id, record.candidate.checkpoint, record.outcome
        return cls(record.created_at, id_, file.checkpoint_id, file.path, record.command, outcome)


def history(reader: Reader) -> list[Earlier]:
    """Every run and verdict, stored or waiting, oldest first."""
    found = [Earlier.of(one) for one in waiting_records(reader) if isinstance(one, Run | Verdict)]
    with suppress(NotFound):
        for created_at, *rest in reader.query(_STORED).rows:
            found.append(Earlier(created_at.replace(tzinfo=UTC), *rest))
    return sorted(found, key=lambda earlier: earlier.created_at)
