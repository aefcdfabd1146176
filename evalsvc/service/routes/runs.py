"""Reading what the store holds: runs, their files and figures, verdicts, and SQL."""

from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse, HTMLResponse, Response
from pydantic import Field

from evalsvc.api.runs import evidence_files, get_run
from evalsvc.service.context import Server, ServerContext
from evalsvc.service.fields import Offset, RequestFields, RunRef
from evalsvc.service.run_index import RunFilter, RunPage
from evalsvc.spec.base import Frozen
from evalsvc.spec.results.belief import Moment
from evalsvc.spec.results.comparison import PairComparison
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.verdict import Verdict
from evalsvc.system.errors import NotFound

MAX_SQL_CHARACTERS = 100_000
MAX_SQL_ROWS = 10_000
MAX_REPORTED_RUNS = 100
REPORT_HEADERS = {"content-security-policy": "sandbox allow-scripts; frame-ancestors 'none'"}
"""A report states its own policy. The sandbox also keeps it from acting as the signed-in user."""

router = APIRouter(prefix="/api", tags=["results"])


class Binary(FileResponse):
    media_type = "application/octet-stream"


class Png(Response):
    media_type = "image/png"


class Csv(Response):
    media_type = "text/csv"


class Sealed(Frozen):
    seal: str = Field(alias="digest", description="A hash of the rest, which shows any edit")


class RunEvidence(Sealed, Run):
    pass


class VerdictEvidence(Sealed, Verdict):
    pass


class StateChoice(RequestFields):
    episode: int | None = Field(default=None, ge=0, le=10**9)
    step: int | None = Field(default=None, ge=0, le=10**9)
    at: Moment | None = None
    saliency: bool = False


class Question(RequestFields):
    sql: str = Field(max_length=MAX_SQL_CHARACTERS, examples=["SELECT count(*) FROM runs"])


class PagedQuestion(Question):
    offset: Offset = 0
    limit: Annotated[int, Field(ge=1, le=MAX_SQL_ROWS)] = MAX_SQL_ROWS
    as_text: bool = Field(default=False, description="Values as text, so NaN and all digits stay")


class Answer(Frozen):
    columns: list[str]
    rows: list[list[Any]]
    truncated: bool = Field(description="There were more rows than the server gives")


@router.get("/runs")
async def list_runs(server: Server, wanted: Annotated[RunFilter, Query()]) -> RunPage:
    """Runs stored by any program, at most a second behind the store."""
    return server.runs.page(wanted)


@router.get("/runs/{run}", response_model=RunEvidence)
def run_evidence(server: Server, run: RunRef) -> Response:
    """The evidence file. Everywhere, a run is its id, the start of one, or `latest`."""
    return _json(evidence_files(run, server.store.db, "evaluation").text)


@router.get("/runs/{run}/states.parquet", response_class=Binary, status_code=200)
def run_states(server: Server, run: RunRef) -> Response:
    return _file(evidence_files(run, server.store.db, "evaluation").states_file, "Parquet file")


@router.get("/runs/{run}/model.onnx", response_class=Binary, status_code=200)
def run_model(server: Server, run: RunRef) -> Response:
    return _file(server.store.model_path(get_run(run, server.store.db).model.sha256), "model")


@router.get("/runs/{run}/figure.png", response_class=Png)
def run_figure(server: Server, run: RunRef, state: Annotated[StateChoice, Query()]) -> Response:
    """Frame, V, A and Q of one state; by default, the one with the largest action gap."""
    run_id = _run_id(server, run)
    return Png(server.request_tasks.fetch("figure", "png", run=run_id, state=state.model_dump()))


@router.get("/runs/{run}/charts/{name}.png", response_class=Png)
def run_chart(
    server: Server, run: RunRef, name: Literal["scores", "returns", "gap", "actions", "calibration"]
) -> Response:
    return Png(server.request_tasks.fetch("chart", "png", run=_run_id(server, run), name=name))


@router.get("/report", response_class=HTMLResponse)
def report(
    server: Server,
    run: Annotated[list[RunRef], Query(min_length=1, max_length=MAX_REPORTED_RUNS)],
    episode: Annotated[list[Offset], Query(default_factory=list, description="For the explorer")],
) -> Response:
    """One self-contained page, with the explorer. Repeat `run` to set runs side by side."""
    page = server.request_tasks.report(tuple(_run_id(server, one) for one in run), tuple(episode))
    return HTMLResponse(page, headers=REPORT_HEADERS)


@router.get("/comparison")
def compare_runs(server: Server, first: RunRef, second: RunRef) -> PairComparison:
    """Differences are the second less the first. Runs under unlike protocols are refused."""
    runs = [_run_id(server, first), _run_id(server, second)]
    options = server.settings.machine_options()
    answer = server.request_tasks.fetch("comparison", "json", runs=runs, options=options)
    return PairComparison.model_validate_json(answer)


@router.get("/verdicts/{verdict}", response_model=VerdictEvidence)
def verdict_evidence(server: Server, verdict: RunRef) -> Response:
    return _json(evidence_files(verdict, server.store.db, "gate").text)


@router.post("/sql", response_model=Answer)
def query(server: Server, question: PagedQuestion) -> Response:
    """One SELECT, in limited time and memory. It cannot write, read files or load extensions."""
    page: dict[str, Any] = {
        "offset": question.offset,
        "max_rows": question.limit,
        "as_text": question.as_text,
    }
    return _json(server.request_tasks.query(question.sql, **page))


@router.post("/sql.csv", response_class=Csv)
def query_file(server: Server, question: Question) -> Response:
    """Every row of one SELECT, under the same limits on time and memory."""
    return Csv(server.request_tasks.query(question.sql, "query_file"))


def _run_id(server: ServerContext, run: str) -> str:
    return get_run(run, server.store.db).run_id


def _json(text: str | bytes) -> Response:
    return Response(text, media_type="application/json")


def _file(path: Path | None, what: str) -> Response:
    if path is None or not path.is_file():
        raise NotFound(f"The server no longer has this run's {what}. Evaluate it again.")
    return Binary(path, filename=path.name, media_type=Binary.media_type)
