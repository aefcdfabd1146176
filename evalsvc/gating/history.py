"""What has been done before: to a checkpoint, and by the latest gate."""

from contextlib import suppress
from pathlib import Path

from evalsvc.evaluation.command import evaluate_command
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.repeat import still_holds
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
_OTHER_MODELS = "SELECT 1 FROM runs WHERE env_id = $env AND model_sha256 != $model LIMIT 1"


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


def is_latest(ref: object) -> bool:
    return str(ref).strip().lower() == "latest"


def baseline_run(store: Store, ref: str) -> Run:
    """A gate's candidate becomes `latest`, so a second try would set it against itself and pass."""
    run = store.run(ref)
    if not is_latest(ref) or not run.command.startswith(GATE_COMMAND):
        return run
    if _passes(store, run):
        return run
    raise BadInput(
        f"`latest` is now run {run.run_id} of {run.checkpoint.path}, from a gate that did not "
        f"pass: {run.command}. Name the baseline by its run's id; `evalsvc runs list` shows them."
    )


def refuse_own_run(store: Store, latest: Run, path: str) -> None:
    """After `evaluate new.pt`, `latest` is new.pt, though the model before it may be meant."""
    own_file = Path(path).resolve() == Path(latest.checkpoint.path).resolve()
    if not own_file or any(verdict.baseline for verdict in _passes(store, latest)):
        return
    like = {"env": latest.protocol.env_id, "model": latest.model.sha256}
    if store.query(_OTHER_MODELS, like).rows:
        raise BadInput(
            f"`latest` is now run {latest.run_id} of {path} itself, which would pass against "
            "itself. Name the baseline by its run's id; `evalsvc runs list` shows them."
        )


def _passes(store: Store, run: Run) -> list[Verdict]:
    earlier = history(store, run.checkpoint.checkpoint_id)
    return [v for v in earlier if isinstance(v, Verdict) and v.passed and v.run_id == run.run_id]


def is_run_of(run: Run, prepared: PreparedAgent) -> bool:
    options = prepared.options
    return (
        (run.model, run.protocol, run.training)
        == (prepared.model, prepared.protocol, prepared.agent.training)
        and run.command == evaluate_command(run.checkpoint.path, options, options.seeds)
        and still_holds(run, prepared)
    )
