"""The result of `suite`."""

from pydantic import Field

from evalsvc.spec.base import Frozen
from evalsvc.spec.results.comparison import Estimate, GroupComparison


class Curve(Frozen):
    group: str
    x: tuple[float, ...]
    y: tuple[Estimate, ...]


class Suite(GroupComparison):
    """Each group is an algorithm, and is judged by the last checkpoint of each training run."""

    protocol: str = Field(description="How the agents were played and scored, in words")
    scales: dict[str, tuple[float, float]] = Field(description="The raw scores that are 0 and 1")
    raw_scores: dict[str, tuple[Estimate, ...]] = Field(description="By group, for each game")
    profiles: tuple[Curve, ...] = Field(description="The share of runs that score over x")
    curves: tuple[Curve, ...] = Field(description="The IQM at training step x")
