"""What is being evaluated: a model that is ready to play, and what it has cost so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsvc.export.model import ExportedModel
from evalsvc.rollout.pool import Pool, Rollout
from evalsvc.runtime.meters import PhaseClock
from evalsvc.spec.agent import Agent
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.measurements import Engine, ModelInfo

if TYPE_CHECKING:
    from torch import nn

    from evalsvc.live.model import SavedModel

type Source = str | Path | nn.Module | SavedModel | Callable[..., Any] | Agent


@dataclass(kw_only=True)
class Costs:
    clock: PhaseClock = field(default_factory=PhaseClock)
    seeds_played: set[int] = field(default_factory=set)
    seeds_found: set[int] = field(default_factory=set)
    """Whole on disk from an earlier run."""
    episodes_played: int = 0
    steps_played: int = 0
    worker_seconds: float = 0.0
    unscored: list["Costs"] = field(default_factory=list)
    """Of play past a time limit, which is no part of the rollout."""
    repeats: bool | None = None
    """What playing some episodes a second time has shown, once that has been paid for."""


@dataclass(frozen=True, kw_only=True)
class Playable:
    """A kept model under a protocol, on an engine."""

    name: str
    options: EvaluateOptions
    model: ModelInfo
    engine: Engine
    device_reason: str
    rollout: Rollout
    pool: Pool
    folder: Path
    """Holds its episodes, and is named by all that decides them."""
    costs: Costs
    edition: Path | None = None
    """For the user's environment or function: the file through which later runs find `folder`."""

    @property
    def protocol(self) -> Protocol:
        return self.rollout.protocol

    @property
    def deterministic(self) -> bool:
        return self.rollout.policy.deterministic

    def without_checkpoint(self) -> "Playable":
        return Playable(**{one.name: getattr(self, one.name) for one in fields(Playable)})


@dataclass(frozen=True, kw_only=True)
class PreparedAgent(Playable):
    """A playable whose checkpoint is at hand, so that it can be checked and recorded."""

    agent: Agent
    env: EnvInfo
    exact: ExportedModel
    """The export before any `--precision`."""
