"""What every request's fields are checked with."""

import re
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from evalsvc.spec.base import Frozen

_RUN_REF = r"^[0-9A-Za-z_-]{1,64}$"


def _names_a_run(ref: str) -> str:
    if not re.fullmatch(_RUN_REF, ref := ref.strip()):
        raise ValueError("give a run's id, the start of one, or latest")
    return ref


RunRef = Annotated[
    str,
    AfterValidator(_names_a_run),
    Field(examples=["latest"], json_schema_extra={"pattern": _RUN_REF}),
]
Offset = Annotated[int, Field(ge=0, le=10**9)]


class RequestFields(Frozen):
    """Built at import, as FastAPI expects, and not by whichever thread has the first request."""

    model_config = ConfigDict(defer_build=False)
