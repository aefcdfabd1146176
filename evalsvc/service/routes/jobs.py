"""Starting, following and cancelling jobs. Routes that only read memory are `async`, so that
they never wait for a thread."""

from typing import Annotated

from fastapi import APIRouter, File, Query

from evalsvc.api.runs import baseline_run_id
from evalsvc.service.context import Server, ServerContext
from evalsvc.service.forms import EvaluationForm, GateForm
from evalsvc.service.jobs.job import Job, JobKind, JobState

router = APIRouter(prefix="/api", tags=["jobs"])


@router.post("/evaluations", status_code=202)
def start_evaluation(server: Server, form: Annotated[EvaluationForm, File()]) -> Job:
    """Upload a checkpoint to evaluate. Once accepted, the job survives a crash or a restart."""
    return _submit(server, "evaluation", form)


@router.post("/gates", status_code=202)
def start_gate(server: Server, form: Annotated[GateForm, File()]) -> Job:
    """Upload a checkpoint to gate. The finished job has the `outcome` and a `verdict_id`."""
    if form.baseline_run:  # `latest` means the run that is latest now
        run_id = baseline_run_id(form.baseline_run, server.store.db)
        form = form.model_copy(update={"baseline_run": run_id})
    return _submit(server, "gate", form)


@router.get("/jobs")
async def list_jobs(
    server: Server, state: JobState | None = None, limit: Annotated[int, Query(ge=1)] = 50
) -> list[Job]:
    """Newest first."""
    return [job for job in reversed(server.queue.jobs()) if state in (None, job.state)][:limit]


@router.get("/jobs/{job_id}")
async def job_status(server: Server, job_id: str) -> Job:
    return server.queue.job(job_id)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(server: Server, job_id: str) -> Job:
    """Stop a job. Its finished episodes stay in the cache; a finished job stays as it is."""
    return server.queue.cancel(job_id)


def _submit(server: ServerContext, kind: JobKind, form: EvaluationForm) -> Job:
    given = form.submission(server.settings.max_episodes)
    return server.queue.submit(kind, given.checkpoint, given.options, given.files)
