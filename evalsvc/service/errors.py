"""Every refusal names its cause: in JSON of one shape, or for a browser on a page."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from evalsvc.service.html import render, wants_page
from evalsvc.spec.base import Frozen
from evalsvc.system.errors import BadInput, EvalsvcError, MachineError, NotFound


class Refusal(Frozen):
    error: str = Field(description="The kind of failure, such as not_found")
    message: str = Field(description="The cause and the next step")


def problem(status: int, message: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    body = Refusal(error=HTTPStatus(status).name.lower(), message=_printable(message))
    return JSONResponse(body.model_dump(), status, headers)


def answer_errors(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, EvalsvcError, OSError, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    status, message = _explain(error)
    if wants_page(request):
        return render("problem.html", status, message=_printable(message))
    return problem(status, message, getattr(error, "headers", None))


def _explain(error: Exception) -> tuple[int, str]:
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError():
            causes = [
                f"{'.'.join(map(str, cause['loc'][1:])) or 'body':.80}: "
                + cause["msg"].removeprefix("Value error, ")
                for cause in error.errors()[:5]
            ]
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


def _printable(message: str) -> str:
    """A client's broken text may be quoted in a message."""
    return message.encode(errors="replace").decode()
