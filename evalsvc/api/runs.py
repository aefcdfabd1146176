"""Listing, reading, importing and deleting what the store holds, and tending its cache."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from evalsvc.gating.history import baseline_run
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.spec.tags import GivenTags, parse_tags
from evalsvc.store import cache, importing, intake, lookup
from evalsvc.store.errors import writing_to
from evalsvc.store.importing import Imported
from evalsvc.store.store import Store
from evalsvc.system.errors import NotFound

TAGGED_RUNS = """(
    FROM runs JOIN run_checkpoints USING (run_id) LEFT JOIN (
        SELECT run_id, list((key, value) ORDER BY key) AS pairs,
               count(*) FILTER (list_contains($tags::VARCHAR[], key || '=' || value)) AS matches
        FROM tags GROUP BY run_id) USING (run_id)
    SELECT *, map_from_entries(coalesce(pairs, [])) AS tags
    WHERE coalesce(matches, 0) = len($tags::VARCHAR[]))"""
"""Runs with their checkpoints and their `tags`. `with_tags` gives its parameter."""


class RunRow(NamedTuple):
    run_id: str
    created_at: datetime
    """In UTC."""
    path: str
    algorithm: str | None
    train_steps: int | None
    env_id: str
    protocol_id: str
    device: str
    precision: str
    episodes: int
    score_mean: float
    score_ci_low: float | None
    score_ci_high: float | None
    overestimation_gap: float | None
    episodes_cut_short: int
    stopped_early: bool
    tags: dict[str, str]


class VerdictRow(NamedTuple):
    verdict_id: str
    outcome: str
    run_id: str
    baseline_run_id: str | None
    baseline_path: str | None


class EvidenceFiles(NamedTuple):
    text: str
    """The evidence file's JSON, from the store."""
    file: Path | None
    states_file: Path | None
    """Each is None if it is no longer where it was written."""


class Usage(NamedTuple):
    cache_bytes: int
    limit_bytes: int
    model_bytes: int


def list_runs(
    db: Path,
    *,
    env: str | None = None,
    algorithm: str | None = None,
    path: str | None = None,
    tags: GivenTags | None = None,
    by: str | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[RunRow]:
    """Newest first; with `by`, in groups that share a value of that tag.

    `env` and `path` match any part, and `algorithm` the whole, in any case. `tags` match exactly.
    """
    query = f"""
        SELECT {", ".join(RunRow._fields)} FROM {TAGGED_RUNS}
        WHERE contains(lower(env_id), lower($env)) AND contains(lower(path), lower($path))
          AND ($algorithm = '' OR lower(algorithm) = lower($algorithm))
        ORDER BY try_cast(tags[$by] AS DOUBLE), tags[$by], created_at DESC, run_id
        LIMIT $limit OFFSET $offset"""
    wanted = {"env": env, "algorithm": algorithm, "path": path}
    filters = {name: (text or "").strip() for name, text in wanted.items()}
    paging = {"by": by or "", "limit": limit, "offset": offset}
    try:
        rows = Store(db).query(query, filters | with_tags(tags) | paging).rows
    except NotFound:
        return []
    return [RunRow(*row) for row in rows]


def latest_verdicts(db: Path) -> dict[str, VerdictRow]:
    """Of each run that was a gate's candidate, by the run's id."""
    query = f"SELECT {', '.join(VerdictRow._fields)} FROM verdicts ORDER BY created_at"
    try:
        rows = [VerdictRow(*row) for row in Store(db).query(query).rows]
    except NotFound:
        return {}
    return {row.run_id: row for row in rows}


def get_verdict(ref: str, db: Path) -> Verdict:
    record = Store(db).find(ref, "gate").evidence.record
    assert isinstance(record, Verdict)
    return record


def with_tags(tags: GivenTags | None) -> dict[str, list[str]]:
    return {"tags": ["=".join(tag) for tag in parse_tags(tags).items()]}


def get_run(ref: str, db: Path) -> Run:
    return Store(db).run(ref)


def baseline_run_id(ref: str, db: Path) -> str:
    """The run that a gate would take as its baseline now."""
    return baseline_run(Store(db), ref).run_id


def evidence_files(ref: str, db: Path, kind: str | None = None) -> EvidenceFiles:
    found = Store(db).find(ref, kind)
    files = (found.evidence_file, found.evidence_file.with_suffix(".parquet"))
    return EvidenceFiles(found.evidence.text(), *(f if f.is_file() else None for f in files))


def take_in(db: Path) -> int:
    """Take in waiting results if the file is free. Gives the number that still wait."""
    store = Store(db)
    store.take_in(quiet=True)
    return len(store.waiting())


def import_evidence(paths: Iterable[Path], db: Path, evidence: Path | None = None) -> Imported:
    return importing.import_evidence(Store(db, evidence), map(Path, paths))


def delete_runs(refs: Iterable[str], db: Path, *, evidence: bool = False) -> list[str]:
    """Remove records and give their ids. Their evidence files stay, unless `evidence`."""
    store = Store(db)
    found = {one.evidence.id: one for one in map(store.find, refs)}
    intake.delete(store.db, store.files, list(found))
    for one in found.values() if evidence else ():
        with writing_to(one.evidence_file.parent):
            one.evidence_file.unlink(missing_ok=True)
            one.evidence_file.with_suffix(".parquet").unlink(missing_ok=True)
    return list(found)


def cache_usage(db: Path) -> Usage:
    store = Store(db)
    cached = sum(entry.size_bytes for entry in cache.entries(store.files))
    models = sum(file.stat().st_size for file in store.files.glob("models/*.onnx"))
    return Usage(cached, cache.limit_bytes(), models)


def trim_cache(db: Path, *, clear: bool = False) -> None:
    """Hold the cache to its limit or empty it, and remove models that no run names."""
    store = Store(db)
    limit, spare_seconds = (0, 0) if clear else (cache.limit_bytes(), cache.IN_USE_SECONDS)
    with writing_to(store.files):
        cache.trim(store.files, limit, spare_seconds)
        with suppress(NotFound):
            needed = lookup.model_hashes(store)
            for model in store.files.glob("models/*.onnx"):
                # A younger one may belong to an evaluation that is still going.
                if model.stem not in needed and cache.older_than(model, cache.ABANDONED_SECONDS):
                    model.unlink(missing_ok=True)
