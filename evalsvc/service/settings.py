"""What the person who starts the server decides, and a request never can."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from evalsvc.spec.base import Frozen
from evalsvc.spec.options import MAX_EPISODES, Device
from evalsvc.system.files import DEFAULT_DB


class ServerSettings(Frozen):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    db: Path = DEFAULT_DB
    device: Device = "auto"
    workers: PositiveInt | None = None
    cluster: str | None = None
    jobs: Annotated[int, Field(ge=1, le=64)] = 1
    max_upload_mb: PositiveInt = 1024
    stall_seconds: Annotated[float, Field(gt=0, le=3600)] = 30
    max_queue: PositiveInt = 100
    max_episodes: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 10_000
    sql_seconds: Annotated[float, Field(gt=0, le=3600)] = 10

    def machine_options(self) -> dict[str, Any]:
        """The options of every job, which say where it runs and where its results go."""
        where = self.model_dump(include={"device", "workers", "cluster"})
        # A job works in its folder of uploads, where a relative name would mean one of those.
        if self.cluster and self.cluster.endswith(".json"):
            where["cluster"] = str(Path(self.cluster).resolve())
        return where | {"db": self.db.expanduser().resolve()}
