"""What computed a run, and what was measured of it besides the score."""

from typing import Literal, Self

from pydantic import Field

from evalsvc.spec.base import Frozen, added
from evalsvc.spec.network import Head
from evalsvc.spec.search import Search

Precision = Literal["fp32", "fp16", "int8"]


class ModelInfo(Frozen):
    sha256: str = Field(description="Of the ONNX file, which is kept beside the store")
    size_bytes: int
    precision: Precision
    head: Head
    value_derived: bool = Field(description="V is the mean of Q, not an output of its own")
    kind: str = added("q", "The policy that plays it")
    recurrent: bool = added(False, "It carries a memory from step to step")
    search: Search | None = added(None, "How it searches, if it plans")

    def plays_as(self, other: "ModelInfo") -> bool:
        """A function's hash leaves out what it loads as it runs, such as its weights."""
        return self.sha256 == other.sha256 and self.kind != "function"


class Engine(Frozen):
    """What computed the Q-values. Episodes are reused only on an equal engine."""

    device: Literal["cpu", "cuda"]
    device_name: str = Field(description="The CPU or GPU model")
    provider: str = Field(description="ONNX Runtime's execution provider")
    tf32: bool
    versions: dict[str, str]


class Gap(Frozen):
    """Q of the executed action, or else V, less the realised return, in training's units."""

    mean: float | None
    ci_low: float | None = Field(description="95% interval, with whole episodes as the units")
    ci_high: float | None
    coverage: float | None = Field(description="The share of states that were kept")
    mean_q: float | None = Field(description="Over the kept states")
    mean_return: float | None = Field(description="Over the kept states")
    null_reason: str | None
    exact: float | None = Field(default=None, description="Against Q*, where that is known")
    episodes_left_out: int = added(0, "Those that stalled, or had no state with a known return")


class Parity(Frozen):
    """The ONNX model's Q, or its policy and V, against its reference, on states from real play."""

    reference: Literal["torch-float64", "onnx-reference", "none"]
    states: int
    max_abs_error: float
    mean_abs_error: float
    max_abs_q: float = Field(description="The scale against which to read the errors")
    action_agreement: float
    max_changed_action_gap: float | None = Field(
        description="The most Q or probability, by the reference, that a changed action gave up"
    )
    median_action_gap: float
    max_rebuild_error: float | None = Field(description="Largest |V + A - Q|; null with no Q")
    compute_type: str = Field(description="The type in which the provider really multiplied")

    @classmethod
    def of_no_model(cls) -> Self:
        """A Python function is played as it is, so there is no export that could differ."""
        zeros = ("states", "max_abs_error", "mean_abs_error", "max_abs_q", "median_action_gap")
        nulls = dict.fromkeys(("max_changed_action_gap", "max_rebuild_error"))
        fixed = {"reference": "none", "action_agreement": 1, "compute_type": "python"}
        return cls.model_validate(dict.fromkeys(zeros, 0) | nulls | fixed)

    @property
    def preference(self) -> str:
        """The unit of its action gaps."""
        return "probability" if self.max_rebuild_error is None else "Q"


class Runtime(Frozen):
    """This call's own costs. Reused episodes add nothing to them."""

    wall_seconds: float = Field(description="The sum of the phases, from reading to parity")
    phase_seconds: dict[str, float]
    workers: int
    episodes_reused: int
    steps_played: int
    steps_per_second: float | None = Field(description="Over the rollout; null if none was played")
    latency_p50_ms: float = Field(description="One state through the model, on sampled states")
    latency_p95_ms: float
    peak_ram_bytes: int = Field(description="Over all local processes; shared pages count once")
    peak_vram_bytes: int | None
    vram_context_bytes: int | None = added(None, "The share of CUDA's context and libraries")
    vram_model_bytes: int | None = added(None, "The share of this model's weights and buffers")
    vram_method: str | None
    device_reason: str | None = added(None, "Why this device was chosen")
    host: dict[str, str]
