"""The web page. The server draws all HTML; the script only sends forms and refreshes the jobs."""

from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response

from evalsvc.checkpoints.reading import ATARI_ASSUMPTIONS
from evalsvc.envs.protocols import NAMED
from evalsvc.service.context import Server
from evalsvc.service.fields import RunRef
from evalsvc.service.guard import session_cookie
from evalsvc.service.html import render
from evalsvc.service.routes.runs import compare_runs
from evalsvc.service.run_index import RunFilter

FINISHED_JOBS_SHOWN = 5

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home(server: Server, wanted: Annotated[RunFilter, Query()]) -> Response:
    def link(offset: int) -> str:
        return "/?" + urlencode(wanted.model_dump(exclude_defaults=True) | {"offset": offset})

    page = server.runs.page(wanted)
    choices = {"protocols": NAMED, "assumptions": ATARI_ASSUMPTIONS}
    return render("home.html", page=page, wanted=wanted, link=link, choices=choices)


@router.get("/jobs")
async def jobs(server: Server) -> Response:
    newest = server.queue.jobs()[::-1]
    finished = [job for job in newest if job.finished][:FINISHED_JOBS_SHOWN]
    return render("jobs.html", jobs=[job for job in newest if not job.finished] + finished)


@router.get("/compare")
def comparison(
    server: Server, run: Annotated[list[RunRef], Query(min_length=2, max_length=2)]
) -> Response:
    # The list is newest first, and a change reads best from the older run to the newer.
    return render("comparison.html", pair=compare_runs(server, first=run[1], second=run[0]))


@router.get("/login")
async def login() -> Response:
    return render("login.html")


@router.post("/session")
async def start_session(server: Server, request: Request) -> Response:
    """Like every route, reached only with the token."""
    response = Response(status_code=204)
    name, value = session_cookie(server.token)
    secure = request.url.scheme == "https"
    response.set_cookie(name, value, httponly=True, samesite="strict", secure=secure)
    return response
