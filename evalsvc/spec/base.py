"""The base of every description, and how bad settings are explained."""

import difflib
import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from evalsvc.system.errors import BadInput

MAX_STEPS = 10_000_000
AnyCase = BeforeValidator(lambda word: word.strip().lower() if isinstance(word, str) else word)
StepCount = Annotated[int, Field(ge=1, le=MAX_STEPS)]
Probability = Annotated[float, Field(ge=0, le=1)]


def added(default: Any, description: str | None = None) -> Any:
    """A field added since the first release. At its default it is in no JSON, and so in no id."""
    return Field(default, description=description, exclude_if=lambda value: value == default)


class Frozen(BaseModel):
    """An immutable description that refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, settings: Mapping[str, Any], source: str) -> Self:
        """Validate what a user supplied; `source` names it in the error."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            problems = "; ".join(cls._explain(problem) for problem in error.errors()[:5])
            raise BadInput(f"{source}: {problems}") from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(key, cls.model_fields, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"use {', '.join(cls.model_fields)}"
            return f"unknown key {key!r}; {hint}"
        if problem["type"] == "missing":
            return f"{key} is missing"
        message = problem["msg"].removeprefix("Value error, ")
        return f"{key} is {problem['input']!r:.80}: {message}" if key else str(message)

    def digest(self) -> str:
        """SHA-256 of the fields as JSON."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()
