"""The record of one call to `train`: its settings, costs, checkpoints and curves."""

from datetime import datetime
from typing import Literal

from pydantic import Field, JsonValue

from evalsvc.spec.base import Frozen

TrainingStatus = Literal["finished", "interrupted", "diverged"]


class CurvePoint(Frozen):
    """Training since the previous point. Null where that stretch had no episode or update."""

    step: int = Field(description="Agent steps so far, over all environments")
    updates: int = Field(description="Gradient or table updates so far")
    episodes: int = Field(description="Episodes finished so far")
    wall_seconds: float = Field(description="Training time so far")
    mean_return: float | None = Field(description="Raw score of whole games, exploration included")
    loss: float | None = Field(description="Mean over the updates")
    mean_q: float | None = Field(description="Of the replayed actions")
    epsilon: float | None = Field(description="Null where it differs by state")
    steps_per_second: float
    ram_bytes: int = Field(description="Resident memory of the training process")


class SavedStep(Frozen):
    step: int
    path: str
    checkpoint_id: str = Field(description="SHA-256 of the file")


class TrainingRun(Frozen):
    """A resumed run's record covers the whole run, from step 0."""

    kind: Literal["training"] = "training"
    format_version: Literal[1, 2] = 2
    run_id: str
    created_at: datetime
    status: TrainingStatus = Field(description="finished, interrupted or diverged")
    algorithm: str
    env_id: str
    seed: int
    steps: int = Field(description="Agent steps taken")
    updates: int = Field(description="Gradient or table updates made")
    resumed_from_step: int | None = Field(description="Null unless this call resumed a run")
    parameters: int
    device: Literal["cpu", "cuda"]
    precision: str = Field(description="The type in which updates multiplied; weights are fp32")
    wall_seconds: float
    steps_per_second: float
    final_loss: float | None
    peak_ram_bytes: int
    peak_vram_bytes: int | None = Field(description="Null without a GPU")
    out: str = Field(description="The folder that holds the checkpoints")
    settings: dict[str, JsonValue] = Field(description="Every setting, resolved")
    versions: dict[str, str]
    host: dict[str, str]
    command: str = Field(description="A command that makes this run again")
    checkpoints: tuple[SavedStep, ...]
    curve: tuple[CurvePoint, ...]
