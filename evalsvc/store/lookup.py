"""From what a user calls a record to the record, whether it is stored or still waits."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalsvc.spec.results.run import Run
from evalsvc.store import pending
from evalsvc.store.evidence import Evidence, Record
from evalsvc.store.reader import Reader
from evalsvc.system.errors import BadInput, NotFound

_NOUNS = {None: "record", "evaluation": "run", "training": "training run", "gate": "verdict"}
_MOST_NAMED = 5


class Found(NamedTuple):
    evidence: Evidence
    evidence_file: Path
    """Where it was written; its owner may have moved it since."""
    waiting_states: Path | None = None


def find(reader: Reader, ref: str, kind: str | None) -> Found:
    ref = ref.strip()
    if not ref or not ref.isascii():
        raise BadInput(f"{ref!r:.80} names no run. Give a run_id, the start of one, or `latest`.")
    latest = ref.lower() == "latest"
    prefix = "" if latest else ref.lower()
    if latest:
        kind = kind or "evaluation"
    # Waiting results first: one that is taken in meanwhile is then found in the file.
    matches = _waiting(reader, prefix, kind)
    if ref not in matches:
        matches |= _stored(reader, prefix, kind, 1 if latest else _MOST_NAMED)
    if ref in matches:
        return matches[ref]
    if not matches:
        wanted = f"no {_NOUNS[kind]}" + ("" if latest else f" whose id starts with {ref!r:.80}")
        raise NotFound(f"{reader.db} has {wanted}. `evalsvc runs list` shows what it has.")
    if len(matches) > 1 and not latest:
        ids = ", ".join(sorted(matches)[:_MOST_NAMED])
        raise BadInput(f"{ref!r} starts more than one id, such as {ids}. Give more of it.")
    return max(matches.values(), key=lambda found: found.evidence.record.created_at)


def digests(reader: Reader) -> dict[str, str]:
    """Of every record, by id."""
    held = {id_: found.evidence.digest for id_, found in _waiting(reader, "", None).items()}
    with suppress(NotFound):
        held |= dict(reader.query("SELECT record_id, digest FROM records").rows)
    return held


def waiting_records(reader: Reader) -> list[Record]:
    return [found.evidence.record for found in _waiting(reader, "", None).values()]


def model_hashes(reader: Reader) -> set[str]:
    waiting = waiting_records(reader)
    stored = reader.query("SELECT DISTINCT model_sha256 FROM runs").rows
    return {run.model.sha256 for run in waiting if isinstance(run, Run)} | {h for (h,) in stored}


def _waiting(reader: Reader, prefix: str, kind: str | None) -> dict[str, Found]:
    matches = {}
    for folder in reader.waiting():
        with suppress(BadInput, FileNotFoundError):
            waiting = pending.read(folder)
            evidence = waiting.evidence
            if evidence.id.lower().startswith(prefix) and kind in (None, evidence.record.kind):
                file = _from_store(reader, waiting.evidence_file)
                matches[evidence.id] = Found(evidence, file, waiting.states_file)
    return matches


def _stored(reader: Reader, prefix: str, kind: str | None, most: int) -> dict[str, Found]:
    with reader.reading(quiet=True) as connection:
        numbers = connection.execute(
            "SELECT record_number FROM records "
            "WHERE starts_with(lower(record_id), $prefix) AND kind = coalesce($kind, kind) "
            "ORDER BY lower(record_id) = $prefix DESC, created_at DESC, record_number DESC "
            "LIMIT $most",
            {"prefix": prefix, "kind": kind, "most": most},
        ).fetchall()
        one = "SELECT record_id, document, evidence_file FROM records WHERE record_number = ?"
        rows = [row for number in numbers for row in connection.execute(one, number).fetchall()]
    return {
        id_: Found(Evidence.parse(document, f"{id_} in {reader.db}"), _from_store(reader, file))
        for id_, document, file in rows
    }


def _from_store(reader: Reader, relative: str) -> Path:
    return Path(os.path.normpath(reader.db.resolve().parent / relative))
