"""Starting, following and cancelling jobs. Routes that only read memory are `async`, so that
they never wait for a thread."""

from typing import Annotated

from fastapi import APIRouter, File, Query
from fastapi.responses import PlainTextResponse

from evalsvc.api.runs import baseline_run_id
from evalsvc.service.context import Server, ServerContext
from evalsvc.service.forms import EvaluationForm, GateForm, InspectionForm, JobForm
from evalsvc.service.jobs.job import Job, JobKind, JobState
from evalsvc.system.errors import BadInput, NotFound

router = APIRouter(prefix="/api", tags=["jobs"])


@router.post("/evaluations", status_code=202)
def start_evaluation(server: Server, form: Annotated[EvaluationForm, File()]) -> Job:
    """Upload a checkpoint to evaluate. Once accepted, the job survives a crash or a restart."""
    return _submit(server, "evaluation", form)


@router.post("/gates", status_code=202)
def start_gate(server: Server, form: Annotated[GateForm, File()]) -> Job:
    """Upload a checkpoint to gate. The finished job has the `outcome` and a `verdict_id`."""
    if ref := dict(form)["baseline_run"]:  # `latest` means the run that is latest now
        try:
            form = form.model_copy(update={"baseline_run": baseline_run_id(ref, server.store.db)})
        except BadInput as error:
            raise type(error)(f"Check --baseline-run. {error}") from None
    return _submit(server, "gate", form)


@router.post("/inspections", status_code=202)
def start_inspection(server: Server, form: Annotated[InspectionForm, File()]) -> Job:
    """Upload a checkpoint to learn how to read it. With an env, each likely reading is played."""
    return _submit(server, "inspection", form)


@router.get("/jobs")
async def list_jobs(
    server: Server, state: JobState | None = None, limit: Annotated[int, Query(ge=1)] = 50
) -> list[Job]:
    """Newest first."""
    jobs = [job for job in reversed(server.queue.jobs()) if state in (None, job.state)]
    return [_for_client(server, job) for job in jobs[:limit]]


@router.get("/jobs/{job_id}")
async def job_status(server: Server, job_id: str) -> Job:
    return _for_client(server, server.queue.job(job_id))


@router.get("/jobs/{job_id}/spec.toml", response_class=PlainTextResponse)
async def draft_spec(server: Server, job_id: str) -> str:
    """The best reading that an inspection found."""
    if (spec := server.queue.job(job_id).draft_spec) is None:
        raise NotFound("Only a finished inspection has a spec. Start one.")
    return spec


@router.post("/jobs/{job_id}/cancel")
def cancel_job(server: Server, job_id: str) -> Job:
    """Stop a job. Its finished episodes stay in the cache; a finished job stays as it is."""
    return _for_client(server, server.queue.cancel(job_id))


def _submit(server: ServerContext, kind: JobKind, form: JobForm) -> Job:
    given = form.submission(server.settings.max_episodes)
    return server.queue.submit(kind, given.checkpoint, given.options, given.files)


def _for_client(server: ServerContext, job: Job) -> Job:
    if not job.message:
        return job
    return job.model_copy(update={"message": server.reworded(job.message, page=False)})
