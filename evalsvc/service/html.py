"""Pages, from the templates that the report uses too."""

from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse

from evalsvc.report.pages import environment

_templates = environment("evalsvc.service")


def render(template: str, status: int = 200, **values: Any) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def wants_page(request: Request) -> bool:
    """A person followed a link, as against a program that called the API."""
    return request.method == "GET" and "text/html" in request.headers.get("accept", "")
