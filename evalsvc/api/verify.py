"""Check that a stored run or an evidence file is true."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalsvc.evaluation.sources import as_run, is_evidence
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.comparison import Check, Verification
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.errors import EditedEvidence
from evalsvc.store.evidence import read_evidence
from evalsvc.store.saved_run import SavedRun
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput
from evalsvc.verification.chain import run_checks


def verify(
    source: str | Path, *, checkpoint: str | Path | None = None, **options: Any
) -> Verification:
    """Verify a stored run or an evidence file; for a verdict's file, its candidate's run.

    `checkpoint` is where that file now is. The options are `db`, `workers` and those that read
    a checkpoint.
    """
    settings = EvaluateOptions.checked(options, "Options")
    if checkpoint is not None and not Path(checkpoint).is_file():
        raise BadInput(f"{checkpoint} is not a file. Check --checkpoint.")
    store, path = Store(settings.db), Path(checkpoint) if checkpoint else None
    try:
        saved = _open(source, store)
    except EditedEvidence as error:
        run_id, where = _locate_edit(Path(source), store, path, settings)
        edited = Check(name="evidence", status="mismatch", detail=f"{error}{where}")
        return Verification(run_id=run_id, checks=(edited,))
    whole = Check(name="evidence", status="ok", detail="The record matches its digest.")
    checks = (whole, *run_checks(saved, path, settings))
    return Verification(run_id=saved.run.run_id, checks=checks)


def _open(source: str | Path, store: Store) -> SavedRun:
    file = Path(source)
    if not (is_evidence(file) or file.is_file()):
        return SavedRun(store.run(str(source)), store)
    record = read_evidence(file)
    if isinstance(record, Verdict):
        beside = file.with_name(f"{Path(record.run_id).name}.json")
        if not beside.is_file():
            return SavedRun(store.run(record.run_id), store)
        file, record = beside, read_evidence(beside)
    return SavedRun(as_run(record, file), store, file)


def _locate_edit(
    file: Path, store: Store, checkpoint: Path | None, options: EvaluateOptions
) -> tuple[str | None, str]:
    """A digest says only that something changed. The other checks can often say what."""
    with suppress(OSError, ValueError, BadInput):
        content = json.loads(file.read_text(encoding="utf-8-sig"))
        if content.pop("digest", None) is None:
            return None, ""
        run = Run.model_validate(content)
        last = list(run_checks(SavedRun(run, store, file), checkpoint, options))[-1]
        return run.run_id, f" First difference: {last.detail}" * (last.status == "mismatch")
    return None, ""
