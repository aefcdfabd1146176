"""The record of one evaluation: the evidence file, the `--json` line and the Python result."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from evalsvc.spec.agent import Checkpoint, TrainingFacts
from evalsvc.spec.base import Frozen, added
from evalsvc.spec.episode import EndReason
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.diagnostics import Diagnostics, Finding
from evalsvc.spec.results.measurements import Engine, Gap, ModelInfo, Parity, Runtime
from evalsvc.spec.results.score import InfoFigure, Score


class EpisodeSummary(Frozen):
    episode: int
    seed: int
    score: float
    steps: int
    end_reason: EndReason
    trace_sha256: str
    stalled_steps: int
    duplicate_of: int | None = Field(description="The first episode with the same trace")
    cut_short: bool = added(False, "A cap on steps ended it before the game's own rules did")
    tail_return: float | None = added(None, "The return of unscored play past the time limit")
    info: dict[str, float] = added({}, "The last value of each key of `info` that was kept")


class Run(Frozen):
    kind: Literal["evaluation"] = "evaluation"
    format_version: Literal[1, 2] = 2
    run_id: str
    created_at: datetime
    checkpoint: Checkpoint
    training: TrainingFacts
    model: ModelInfo
    engine: Engine
    protocol: Protocol
    protocol_id: str
    action_names: tuple[str, ...]
    seed: int = Field(description="Of the first episode; `evaluate` resets episode i with seed + i")
    steps: int
    score: Score
    gap: Gap
    parity: Parity
    diagnostics: Diagnostics
    findings: tuple[Finding, ...]
    runtime: Runtime
    episodes: tuple[EpisodeSummary, ...]
    info: dict[str, InfoFigure] = added({}, "By key of the environment's `info`")
    stopped_early: bool = added(False, "A gate ended it once the scores had decided a rule")
    reproducible: bool | None = added(None, "An episode played twice was the same; null if untried")
    sample_actions: dict[int, str] = added(
        {}, "Of a few episodes by number, to replay them: little-endian int32, zlib, then base64"
    )
    tags: dict[str, str] = added({}, "The user's own labels")
    command: str = Field(description="A command that makes this run again")
    states_sha256: str | None = Field(
        default=None, description="Of the per-state Parquet file; set when the run is stored"
    )

    def label(self, key: str) -> str | None:
        """What it is grouped by: its tag, or for `algorithm` with no such tag, the file's own."""
        return self.tags.get(key, self.checkpoint.algorithm if key == "algorithm" else None)
