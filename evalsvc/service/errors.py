"""Every refusal names its cause: in JSON of one shape, or for a browser on a page."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from evalsvc.service.html import from_page, render, wants_page
from evalsvc.service.messages import field_name
from evalsvc.spec.base import Frozen
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError, NotFound


class Refusal(Frozen):
    error: str = Field(description="The kind of failure, such as not_found")
    message: str = Field(description="The cause and the next step")


def problem(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = Refusal(error=HTTPStatus(status).name.lower(), message=message)
    return JSONResponse(body.model_dump(), status, headers)


def answer_errors(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, EvalsvcError, OSError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    page = from_page(request)
    status, message = _explain(error, page)
    message = request.app.state.context.reworded(message, page)
    if wants_page(request):
        return render("problem.html", status, message=message)
    return problem(status, message, getattr(error, "headers", None))


def _explain(error: Exception, page: bool) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            causes = [_cause(problem, page) for problem in error.errors()[:5]]
            return 400, f"{'; '.join(causes)}. /openapi.json lists what is accepted."
        case NotFound():
            return 404, str(error)
        case BadInput():
            return 400, str(error)
        case MachineError():
            return 503, str(error)
        case OSError():
            return 503, f"The server could not use its disk: {error.strerror}. Try again later."
        case _:
            return 500, f"evalsvc failed with {type(error).__name__}. See the server's log."


def _cause(problem: Mapping[str, Any], page: bool) -> str:
    field = field_name(str([*problem["loc"][1:], "body"][0])[:80], page)
    if problem["type"] == "extra_forbidden":
        return f"{field} does not apply to this request"
    cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").rstrip(".")
    return f"{field}: {cause}"
