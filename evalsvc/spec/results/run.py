"""The record of one evaluation: the evidence file, the `--json` line and the Python result."""

import math
import re
from datetime import datetime
from typing import Literal

from pydantic import Field

from evalsvc.spec.agent import Checkpoint, TrainingFacts
from evalsvc.spec.base import Frozen, added
from evalsvc.spec.episode import EndReason
from evalsvc.spec.numbers import number
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.diagnostics import Diagnostics, Finding
from evalsvc.spec.results.measurements import Engine, Gap, ModelInfo, Parity, Runtime
from evalsvc.spec.results.score import CUT_SHORT, InfoFigure, Score
from evalsvc.spec.tags import tags_text

_SCORE_FIGURES = ("mean", "ci_low", "ci_high", "median", "min", "max")
_PARITY_FIGURES = {"max_abs_error", "action_agreement"}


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
    data_files: dict[str, str | None] = added(
        {}, "The hash of each file that the user's environment read; null if it was not there"
    )
    tags: dict[str, str] = added({}, "The user's own labels")
    command: str = Field(description="A command that makes this run again")
    states_sha256: str | None = Field(
        default=None, description="Of the per-state Parquet file; set when the run is stored"
    )

    def metrics(self, prefix: str = "") -> dict[str, float]:
        """Flat numbers for TensorBoard, W&B or MLflow. One that is not known is left out."""
        score, gap = self.score, self.gap
        figures = {
            **{f"score_{name}": getattr(score, name) for name in _SCORE_FIGURES},
            "human_normalised": score.human_normalised,
            "episodes": len(self.episodes),
            "episodes_cut_short": score.cut_short,
            "episode_steps_mean": self.steps / len(self.episodes),
            "overestimation_gap": gap.mean,
            **{f"gap_{name}": getattr(gap, name) for name in ("ci_low", "ci_high", "coverage")},
            **(self.parity.model_dump(include=_PARITY_FIGURES) if self.parity.states else {}),
            "wall_seconds": self.runtime.wall_seconds,
            **dict(self.diagnostics),
            # MLflow takes no other characters.
            **{f"info/{re.sub(r'[^A-Za-z0-9_-]', '_', k)}": v.mean for k, v in self.info.items()},
        }
        return {
            prefix + name: float(value)
            for name, value in figures.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }

    def summary(self) -> dict[str, str]:
        """The main facts as short texts, by heading."""
        step, cut = self.checkpoint.train_steps, self.score.cut_short
        facts = {
            "Run": self.run_id,
            "Checkpoint": self.checkpoint.path[-70:] + (f" at step {step:,}" if step else ""),
            "Environment": self.protocol.env_id[:60],
            "Score": f"{_with_interval(self.score)} over {len(self.episodes):,} episode"
            + "s" * (len(self.episodes) > 1)
            + f", {cut:,} {CUT_SHORT}" * bool(cut),
            "Gap": "not known" if self.gap.mean is None else _with_interval(self.gap),
            "Findings": ", ".join(finding.code for finding in self.findings)[:60],
            "Tags": tags_text(self.tags)[:60],
        }
        return {name: text for name, text in facts.items() if text}

    def __repr__(self) -> str:
        return "\n".join(f"{name:<12}{text}" for name, text in self.summary().items())

    __str__ = __repr__

    def changed_data(self, other: "Run") -> str | None:
        """A file that the environment read in both runs, with other content."""
        theirs = other.data_files
        return next((at for at, sha in self.data_files.items() if theirs.get(at, sha) != sha), None)

    def label(self, key: str) -> str | None:
        """What it is grouped by: its tag, or for `algorithm` with no such tag, the file's own."""
        return self.tags.get(key, self.checkpoint.algorithm if key == "algorithm" else None)


def _with_interval(figure: Score | Gap) -> str:
    ends = f" (95% interval {number(figure.ci_low)} to {number(figure.ci_high)})"
    return number(figure.mean) + ("" if figure.ci_low is None else ends)
