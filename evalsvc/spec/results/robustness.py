"""One agent's scores with and without each source of randomness."""

from typing import Literal

from pydantic import Field

from evalsvc.spec.agent import Checkpoint
from evalsvc.spec.base import Frozen
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.diagnostics import Finding
from evalsvc.spec.results.score import Score


class Condition(Frozen):
    name: str
    run_id: str
    protocol: Protocol
    episodes: int
    score: Score


class Robustness(Frozen):
    kind: Literal["robustness"] = "robustness"
    format_version: Literal[1] = 1
    run_id: str = Field(description="The run without randomness, which keeps these findings")
    checkpoint: Checkpoint
    conditions: tuple[Condition, ...] = Field(description="The one without randomness comes first")
    findings: tuple[Finding, ...]
