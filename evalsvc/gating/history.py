"""What has been done before: to a checkpoint, and by the latest gate."""

from contextlib import suppress

from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.evidence import Evidence
from evalsvc.store.lookup import waiting_records
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound

GATE_COMMAND = "evalsvc gate "
_OF_CHECKPOINT = """
    SELECT document FROM records WHERE record_id IN (
        SELECT run_id FROM runs WHERE checkpoint_id = $id
        UNION ALL SELECT verdict_id FROM verdicts WHERE candidate_id = $id)"""


def history(store: Store, checkpoint_id: str) -> list[Run | Verdict]:
    """The runs and verdicts of these bytes, stored or waiting, newest first."""
    records = waiting_records(store)
    with suppress(NotFound):
        documents = store.query(_OF_CHECKPOINT, {"id": checkpoint_id}).rows
        records += [Evidence.parse(text, str(store.db)).record for (text,) in documents]
    found = [
        one
        for one in records
        if isinstance(one, Run | Verdict)
        and (one if isinstance(one, Run) else one.candidate).checkpoint.checkpoint_id
        == checkpoint_id
    ]
    return sorted(found, key=lambda one: one.created_at, reverse=True)


def baseline_run(store: Store, ref: str) -> Run:
    """A gate's candidate becomes `latest`, so a second try would set it against itself and pass."""
    run = store.run(ref)
    if ref.strip().lower() != "latest" or not run.command.startswith(GATE_COMMAND):
        return run
    for earlier in history(store, run.checkpoint.checkpoint_id):
        if isinstance(earlier, Verdict) and earlier.passed and earlier.run_id == run.run_id:
            return run
    raise BadInput(
        f"`latest` is now run {run.run_id} of {run.checkpoint.path}, from a gate that did not "
        f"pass: {run.command}. Name the baseline by its run's id; `evalsvc runs list` shows them."
    )
