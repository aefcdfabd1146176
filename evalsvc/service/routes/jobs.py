"""Starting, following and cancelling jobs. Routes that only read memory are `async`, so that
they never wait for a thread."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, File, Query, Request
from fastapi.responses import PlainTextResponse

from evalsvc.api.runs import baseline_run_id
from evalsvc.gating.history import is_latest
from evalsvc.service.context import Server, ServerContext
from evalsvc.service.forms import EvaluationForm, GateForm, InspectionForm, JobForm, SelectionForm
from evalsvc.service.jobs.job import Job, JobKind, JobState
from evalsvc.system.errors import BadInput, NotFound

router = APIRouter(prefix="/api", tags=["jobs"])


async def _one_checkpoint(request: Request) -> None:
    """FastAPI would keep the last of several, and drop the others unseen."""
    if len((await request.form()).getlist("checkpoint")) > 1:
        raise BadInput(
            "This job takes one checkpoint. Send a request for each, or all to /api/selections."
        )


@router.post("/evaluations", status_code=202, dependencies=[Depends(_one_checkpoint)])
def start_evaluation(server: Server, form: Annotated[EvaluationForm, File()]) -> Job:
    """Upload a checkpoint to evaluate. Once accepted, the job survives a crash or a restart."""
    return _submit(server, "evaluation", form)


@router.post("/gates", status_code=202, dependencies=[Depends(_one_checkpoint)])
def start_gate(server: Server, form: Annotated[GateForm, File()]) -> Job:
    """Upload a checkpoint to gate. The finished job has the `outcome` and a `verdict_id`."""
    if ref := dict(form)["baseline_run"]:  # `latest` means the run that is latest now
        try:
            form = form.model_copy(update={"baseline_run": baseline_run_id(ref, server.store.db)})
        except BadInput as error:
            raise type(error)(f"Check --baseline-run. {error}") from None
    return _submit(server, "gate", form, {"baseline_was_latest": True} if is_latest(ref) else {})


@router.post("/inspections", status_code=202, dependencies=[Depends(_one_checkpoint)])
def start_inspection(server: Server, form: Annotated[InspectionForm, File()]) -> Job:
    """Upload a checkpoint to learn how to read it. With an env, each likely reading is played."""
    return _submit(server, "inspection", form)


@router.post("/selections", status_code=202)
def start_selection(server: Server, form: Annotated[SelectionForm, File()]) -> Job:
    """Upload checkpoints to race. The finished job has the `selection` and the winner's run."""
    return _submit(server, "selection", form)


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


def _submit(
    server: ServerContext, kind: JobKind, form: JobForm, more: Mapping[str, bool] = {}
) -> Job:
    given = form.submission(server.settings.max_episodes)
    return server.queue.submit(kind, given.checkpoints, {**given.options, **more}, given.files)


def _for_client(server: ServerContext, job: Job) -> Job:
    reworded = partial(server.reworded, page=False)
    if best := job.selection:
        failures = {name: reworded(cause) for name, cause in best.failures.items()}
        told = {"failures": failures, "notes": tuple(map(reworded, best.notes))}
        return job.model_copy(update={"selection": best.model_copy(update=told)})
    return job.model_copy(update={"message": reworded(job.message)}) if job.message else job
