"""The HTTP application."""

from typing import Any

from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from evalsvc import __version__
from evalsvc.service.context import ServerContext
from evalsvc.service.errors import Refusal, answer_errors
from evalsvc.service.guard import Guard
from evalsvc.service.routes import jobs, pages, runs

_PROBLEM = {"content": {"application/json": {"schema": Refusal.model_json_schema()}}}
_PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "400 bad input, 401 token, 404, 408 stalled, 413 too large, 429 busy",
        **_PROBLEM,
    },
    "503": {"description": "The machine: a full disk, a locked store", **_PROBLEM},
}


def create_app(context: ServerContext) -> FastAPI:
    app = FastAPI(
        title="evalsvc",
        version=__version__,
        summary="Evaluate, gate and race RL checkpoints, and query the evidence.",
        docs_url=None,  # both of FastAPI's viewers load scripts from other hosts
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context

    @app.get("/health", tags=["server"])
    async def health() -> dict[str, str]:
        """Needs no token."""
        return {"status": "ok"}

    documented = Security(HTTPBearer(auto_error=False))  # `Guard` does the checking
    for api in (jobs, runs):
        app.include_router(api.router, dependencies=[documented], responses=_PROBLEMS)
    app.include_router(pages.router)
    app.mount("/static", StaticFiles(packages=[("evalsvc.service", "static")]))
    answer_errors(app)
    app.add_middleware(
        Guard,
        token=context.token,
        max_upload_bytes=context.settings.max_upload_mb << 20,
        stall_seconds=context.settings.stall_seconds,
        require_room=context.queue.require_room,
    )
    return app
