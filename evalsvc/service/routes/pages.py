"""The web pages. The server draws all HTML; scripts only send forms and keep a page fresh."""

from collections.abc import Callable
from typing import Annotated, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from pydantic import ConfigDict

from evalsvc.analysis.diagnostics.findings import TITLES
from evalsvc.api.runs import evidence_files, get_run, get_verdict
from evalsvc.service.context import Server
from evalsvc.service.controls import form_sections
from evalsvc.service.fields import Offset, RequestFields, RunRef
from evalsvc.service.guard import session_cookie
from evalsvc.service.html import render
from evalsvc.service.jobs.job import JobState
from evalsvc.service.labels import GATE_ONLY
from evalsvc.service.routes.runs import compare_runs
from evalsvc.service.run_index import PageFilter
from evalsvc.spec.results.verdict import Outcome
from evalsvc.system.errors import BadInput

FINISHED_JOBS_AT_HOME = 3
JOBS_A_PAGE = 50
FORM = form_sections()

router = APIRouter(include_in_schema=False)


class JobFilter(RequestFields):
    model_config = ConfigDict(extra="ignore")

    state: JobState | Outcome | Literal[""] = ""
    offset: Offset = 0


@router.get("/")
async def home(server: Server, wanted: Annotated[PageFilter, Query()]) -> Response:
    newest = server.queue.jobs()[::-1]
    finished = [job.job_id for job in newest if job.finished][:FINISHED_JOBS_AT_HOME]
    return render(
        "home.html",
        form=FORM,
        gate_only=GATE_ONLY,
        jobs=[job for job in newest if not job.finished or job.job_id in finished],
        job_count=len(newest),
        runs=server.runs,
        page=server.runs.page(wanted),
        wanted=wanted,
        link=_links("/", wanted),
        advice=server.reworded,
    )


@router.get("/jobs")
async def jobs(server: Server, wanted: Annotated[JobFilter, Query()]) -> Response:
    newest = server.queue.jobs()[::-1]
    found = [job for job in newest if wanted.state in ("", job.state, job.outcome)]
    return render(
        "jobs.html",
        jobs=found[wanted.offset : wanted.offset + JOBS_A_PAGE],
        total=len(found),
        limit=JOBS_A_PAGE,
        runs=server.runs,
        wanted=wanted,
        link=_links("/jobs", wanted),
        advice=server.reworded,
    )


@router.get("/runs/{run}")
def run_page(server: Server, run: RunRef) -> Response:
    found, db = get_run(run, server.store.db), server.store.db
    gated = server.runs.verdicts.get(found.run_id)
    return render(
        "run_page.html",
        run=found,
        verdict=gated and get_verdict(gated.verdict_id, db),
        has_states=evidence_files(found.run_id, db).states_file is not None,
        has_model=server.store.model_path(found.model.sha256).is_file(),
        finding_titles=TITLES,
        advice=server.reworded,
    )


@router.get("/compare")
def comparison(
    server: Server,
    run: Annotated[list[RunRef], Query(default_factory=list)],
    swap: bool = False,
) -> Response:
    if len(run) != 2:
        raise BadInput("A comparison takes two runs. Tick two in the list of runs.")
    # A change reads best from the older run to the newer.
    both = [get_run(one, server.store.db) for one in run]
    first, second = sorted(both, key=lambda one: one.created_at, reverse=swap)
    return render(
        "comparison.html",
        pair=compare_runs(server, first.run_id, second.run_id),
        runs=(first, second),
        swapped="/compare?" + urlencode({"run": run, "swap": not swap}, doseq=True),
        advice=server.reworded,
    )


@router.get("/login")
async def login() -> Response:
    return render("login.html")


@router.post("/session")
async def start_session(server: Server, request: Request) -> Response:
    """Like every route, reached only with the token, or with the cookie that this sets."""
    response = Response(status_code=204)
    name, value = session_cookie(server.token)
    # Behind a proxy only the browser knows that it speaks TLS.
    secure = request.headers.get("origin", request.url.scheme).startswith("https")
    response.set_cookie(name, value, httponly=True, samesite="strict", secure=secure)
    return response


@router.delete("/session")
async def end_session(server: Server) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(session_cookie(server.token)[0], httponly=True, samesite="strict")
    return response


def _links(path: str, wanted: RequestFields) -> Callable[[int], str]:
    """From an offset to that page of the same list."""
    query = wanted.model_dump(exclude_defaults=True)
    return lambda offset: f"{path}?{urlencode(query | {'offset': offset})}"
