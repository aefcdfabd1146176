"""The result of `sweep`."""

from typing import Literal

from pydantic import Field, JsonValue

from evalsvc.spec.base import Frozen
from evalsvc.spec.results.score import InfoFigure, Score


class SweepRow(Frozen):
    """One checkpoint at one point of the grid. It has either a run or an error."""

    checkpoint: str
    point: dict[str, JsonValue] = Field(description="The arguments that the grid set")
    run_id: str | None = None
    episodes: int = 0
    score: Score | None = None
    info: dict[str, InfoFigure] = Field(default={})
    error: str | None = None


class Sweep(Frozen):
    kind: Literal["sweep"] = "sweep"
    rows: tuple[SweepRow, ...] = Field(description="By checkpoint; the last key changes fastest")
