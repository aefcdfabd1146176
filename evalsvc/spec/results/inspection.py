"""What `evalsvc inspect` finds in a file."""

from statistics import fmean
from typing import Any

from pydantic import Field, computed_field

from evalsvc.spec.base import Frozen


class InspectedLayer(Frozen):
    name: str
    kind: str
    shape: tuple[int, ...]
    parameters: int


class TriedReading(Frozen):
    settings: dict[str, Any] = Field(description="The keys of a spec that give this reading")
    departures: int = Field(description="How many of them differ from standard by choice")
    scores: tuple[float, ...]
    bellman_error: float = Field(description="Mean absolute error over ten steps, in reward")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def score(self) -> float:
        return fmean(self.scores)


class Inspection(Frozen):
    path: str
    format: str
    describes_itself: bool
    algorithm: str | None
    train_steps: int | None
    train_seed: int | None
    parameters: int
    layers: tuple[InspectedLayer, ...]
    stated: dict[str, Any] = Field(description="What the file says, as the keys of a spec")
    open: tuple[str, ...] = Field(description="The keys that neither it nor its spec settles")
    problem: str | None = Field(description="Why it cannot be evaluated as it stands")
    draft_spec: str
    probed: tuple[TriedReading, ...] = Field(description="Best first")
