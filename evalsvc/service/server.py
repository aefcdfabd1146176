"""Starts the server, and stops it cleanly."""

import asyncio
import gc
import re
import secrets
import signal
import socket
from collections.abc import Callable

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from evalsvc.service.app import create_app
from evalsvc.service.context import ServerContext
from evalsvc.service.settings import ServerSettings
from evalsvc.service.task_process import TOKEN_VARIABLE
from evalsvc.system.errors import BadInput

SHUTDOWN_SECONDS = 3


def serve(settings: ServerSettings, token: str | None, tell: Callable[[str], None]) -> None:
    """Serve until interrupted. With no `token`, one is made and told."""
    if token is not None and not re.fullmatch(r"[!-~]{16,512}", token):
        raise BadInput(
            f"{TOKEN_VARIABLE} must be 16 to 512 ASCII characters with no space. "
            "Leave it unset, and the server makes one."
        )
    context = ServerContext(settings, token or secrets.token_urlsafe(24))
    config = uvicorn.Config(
        create_app(context),
        log_config=None,  # its own would close every log handler that the process has
        log_level="warning",
        lifespan="off",
        http=_impatient(settings.stall_seconds),
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    # uvicorn raises the signal again once it has stopped, and that must not skip the clean-up.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with _listen(settings) as listener, context.running():
        url = _url(listener)
        tell(f"Serving {settings.db} at {url}")
        if token is None:
            tell(f"Token: {context.token}\nOpen {url}/login#{context.token}")
        gc.freeze()  # so that collections, which stop every request, skip the libraries
        try:
            uvicorn.Server(config).run([listener])
        except KeyboardInterrupt:
            tell("Stopped. Unfinished jobs go on at the next start.")


def _impatient(seconds: float) -> type[H11Protocol]:
    """uvicorn would wait for ever for a request's headers, or for the rest of a refused body."""

    class ImpatientProtocol(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._check(idle_after=self)

        def _check(self, idle_after: object) -> None:
            idle = self.cycle is None or self.cycle.response_complete
            if idle and self.cycle is idle_after:
                self.transport.close()
            elif not self.transport.is_closing():
                self.loop.call_later(seconds, self._check, self.cycle if idle else self)

    return ImpatientProtocol


def _listen(settings: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise BadInput(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
