"""The record of one gate: the evidence file, the `--json` line and the Python result."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from evalsvc.spec.agent import Checkpoint
from evalsvc.spec.base import Frozen, added
from evalsvc.spec.results.measurements import Parity, Precision
from evalsvc.spec.results.score import CUT_SHORT, ScoreTest

Outcome = Literal["pass", "fail", "undecided"]
EXIT_CODES: dict[Outcome, int] = {"pass": 0, "fail": 1, "undecided": 3}


class RuleResult(Frozen):
    rule: str = Field(description="min-score, max-drop, max-error, ... or a SQL rule's name")
    outcome: Outcome
    reason: str
    value: float | None = Field(default=None, description="What was measured")
    limit: float | None = Field(default=None, description="What the rule allows, in those units")
    test: ScoreTest | None = None


class Contender(Frozen):
    """A gate's candidate or its baseline."""

    checkpoint: Checkpoint
    run_id: str = Field(description="The run that holds its episodes")
    model_sha256: str
    precision: Precision
    size_bytes: int
    device: Literal["cpu", "cuda"]
    latency_p50_ms: float | None = Field(description="Null for a run from an earlier call")
    episodes: int
    score_mean: float
    cut_short: int = added(0, "Episodes that a cap ended before the game's own rules did")
    parity: Parity
    played_again: bool = added(
        False, "That run no longer held, so `episodes` and `score_mean` are of its model now"
    )


class Verdict(Frozen):
    kind: Literal["gate"] = "gate"
    format_version: Literal[1, 2] = 2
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
    inputs_sha256: str | None = added(None, "Of the content of all that decided it")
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
        where = f"{self.candidate.checkpoint.path} on {self.env_id}"
        return (
            f"The gate {words[self.outcome]}: {where}"
            + f", with scores {CUT_SHORT}" * self.cut_short
        )

    @property
    def cut_short(self) -> bool:
        return any(one.cut_short for one in (self.candidate, self.baseline) if one)

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.outcome]
