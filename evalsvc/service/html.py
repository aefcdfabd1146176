"""Pages, from the templates that the report uses too."""

from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse

from evalsvc.report.pages import environment
from evalsvc.service.labels import label

PAGE_HEADER = "x-evalsvc-page"
"""A browser sends the cookie whoever made the request, but only our page can add a header."""

_templates = environment("evalsvc.service")
_templates.globals["label"] = label


def render(template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """A page that shows messages is given `advice`, which words them for the page."""
    return HTMLResponse(_templates.get_template(template).render(values), status)


def wants_page(request: Request) -> bool:
    """A person followed a link, as against a program that called the API."""
    return request.method == "GET" and "text/html" in request.headers.get("accept", "")


def from_page(request: Request) -> bool:
    return wants_page(request) or PAGE_HEADER in request.headers
