"""Refuses a request that lacks the token or is too large, and ends one whose body stalls."""

import asyncio
import hmac
from collections.abc import Callable
from urllib.parse import urlencode

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evalsvc.service.errors import problem
from evalsvc.service.html import PAGE_HEADER, wants_page

OPEN_PATHS = frozenset({"/health", "/login", "/static/login.js", "/static/server.js"})
UPLOAD_PATHS = frozenset({"/api/evaluations", "/api/gates", "/api/inspections", "/api/selections"})
MAX_OTHER_BODY_BYTES = 1 << 20
PROGRESS_BYTES = 16 << 10
"""A body earns more time by this much, so that a trickle counts as a stall."""

_SAFETY_HEADERS = {
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'self'"
    ),
}


def session_cookie(token: str) -> tuple[str, str]:
    """The name and value that stand for the token in a browser.

    Cookies ignore ports, so each token has a name of its own and servers can share a host.
    """
    name, value = (hmac.digest(token.encode(), use, "sha256").hex() for use in (b"name", b"value"))
    return f"evalsvc-{name[:8]}", value


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        token: str,
        max_upload_bytes: int,
        stall_seconds: float,
        require_room: Callable[[], None],
    ) -> None:
        self._app = app
        self._token = token
        self._cookie = session_cookie(token)
        self._max_upload_bytes = max_upload_bytes
        self._stall_seconds = stall_seconds
        self._require_room = require_room

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        upload = request.method == "POST" and scope["path"] in UPLOAD_PATHS
        limit = self._max_upload_bytes if upload else MAX_OTHER_BODY_BYTES
        received, now = 0, asyncio.get_running_loop().time
        deadline: float | None = now() + self._stall_seconds

        async def counted_receive() -> Message:
            nonlocal received, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                stalled = f"The upload stalled for {self._stall_seconds:g} s. Send it again."
                raise HTTPException(408, stalled, {"connection": "close"}) from None
            before, received = received, received + len(message.get("body", b""))
            _require_within(received, limit)
            if not message.get("more_body"):
                deadline = None
            elif received // PROGRESS_BYTES > before // PROGRESS_BYTES:
                deadline = now() + self._stall_seconds
            return message

        async def safe_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SAFETY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        answer = self._refusal(request, limit, upload) or self._app
        await answer(scope, counted_receive, safe_send)

    def _refusal(self, request: Request, limit: int, upload: bool) -> Response | None:
        if request.scope["path"] not in OPEN_PATHS and not self._knows_token(request):
            if wants_page(request):
                wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
                return RedirectResponse(f"/login?{urlencode({'next': wanted})}", 303)
            return problem(
                401,
                "The token is missing or wrong. Send the header 'Authorization: Bearer TOKEN' "
                "with the token that the server printed when it started.",
                {"www-authenticate": "Bearer"},
            )
        try:
            _require_within(int(request.headers.get("content-length", 0)), limit)
            if upload:
                self._require_room()
        except HTTPException as error:
            return problem(error.status_code, error.detail, error.headers)
        return None

    def _knows_token(self, request: Request) -> bool:
        if "authorization" in request.headers:
            scheme, _, token = request.headers["authorization"].partition(" ")
            return scheme.lower() == "bearer" and _same(token.strip(), self._token)
        name, value = self._cookie
        ours = request.method == "GET" or PAGE_HEADER in request.headers
        return ours and _same(request.cookies.get(name, ""), value)


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _require_within(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(
            413,
            f"The request is over the limit of {limit >> 20} MiB. Send less, such as the weights "
            "without optimiser state, or have the server started with a higher limit.",
        )
