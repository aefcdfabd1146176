"""The record of one gate: the evidence file, the `--json` line and the Python result."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from evalsvc.spec.agent import Checkpoint
from evalsvc.spec.base import Frozen
from evalsvc.spec.run import Parity, Precision

Outcome = Literal["pass", "fail", "undecided"]
EXIT_CODES: dict[Outcome, int] = {"pass": 0, "fail": 1, "undecided": 3}


class ScoreTest(Frozen):
    """How a score rule was decided. The settings are fixed before its first episode."""

    method: Literal["betting", "exact", "identical"] = Field(
        description="A sequential test, a count of every possible episode, or equal models"
    )
    alpha: float = Field(description="The most often that a pass, or a fail, is wrong")
    budget: int = Field(description="The most episodes of each agent")
    score_low: float | None = Field(default=None, description="The lowest score assumed")
    score_high: float | None = Field(default=None, description="The highest score assumed")
    range_source: str | None = Field(default=None, description="Where that range came from")
    possible_episodes: int | None = Field(
        default=None, description="How many the protocol allows, if they are few"
    )
    episodes: int = Field(description="Episodes or pairs consumed, in seed order")
    distinct_episodes: int
    outside_range: int = Field(default=0, description="Those with a score outside the range")
    candidate_mean: float | None = None
    baseline_mean: float | None = None
    pass_evidence: float | None = Field(default=None, description="Passes at 1 / alpha")
    fail_evidence: float | None = Field(
        default=None, description="Fails at 1 / alpha, or 2 / alpha with two score rules"
    )
    more_episodes: int | None = Field(
        default=None, description="If undecided, about how many more would settle it"
    )


class RuleResult(Frozen):
    rule: str = Field(description="min-score, max-drop, max-error, ... or a SQL rule's name")
    outcome: Outcome
    reason: str
    value: float | None = Field(default=None, description="What was measured")
    limit: float | None = Field(default=None, description="What the rule allows, in those units")
    test: ScoreTest | None = None


class Contender(Frozen):
    """One side of a gate."""

    checkpoint: Checkpoint
    run_id: str = Field(description="The run that holds its episodes")
    model_sha256: str
    precision: Precision
    size_bytes: int
    device: Literal["cpu", "cuda"]
    latency_p50_ms: float | None = Field(description="Null for a run from an earlier call")
    episodes: int
    score_mean: float
    parity: Parity


class Verdict(Frozen):
    kind: Literal["gate"] = "gate"
    format_version: Literal[1] = 1
    verdict_id: str
    created_at: datetime
    outcome: Outcome = Field(description="fail if any rule fails, else undecided if any is")
    run_id: str = Field(description="The candidate's run")
    env_id: str
    protocol_id: str
    seed: int = Field(description="Episodes were consumed in order from this seed")
    candidate: Contender
    baseline: Contender | None
    rules: tuple[RuleResult, ...]
    wall_seconds: float
    command: str = Field(description="A command that runs this gate again")

    @property
    def passed(self) -> bool:
        return self.outcome == "pass"

    @property
    def summary(self) -> str:
        """The outcome, then one line for each rule."""
        lines = [f"{rule.outcome.upper()} {rule.rule}: {rule.reason}" for rule in self.rules]
        return "\n".join([self.headline, *lines])

    @property
    def headline(self) -> str:
        words = {"pass": "passed", "fail": "failed", "undecided": "is undecided"}
        return f"The gate {words[self.outcome]}: {self.candidate.checkpoint.path} on {self.env_id}"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]
