"""What every request's fields are checked with."""

from typing import Annotated

from pydantic import ConfigDict, Field

from evalsvc.spec.base import Frozen

RunRef = Annotated[str, Field(pattern=r"^[0-9A-Za-z_-]{1,64}$", examples=["latest"])]


class RequestFields(Frozen):
    """Built at import, as FastAPI expects, and not by whichever thread has the first request."""

    model_config = ConfigDict(defer_build=False)
