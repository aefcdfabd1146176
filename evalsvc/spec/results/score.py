"""A run's score, and how a gate tested one."""

from typing import Literal

from pydantic import Field

from evalsvc.spec.base import Frozen


class Score(Frozen):
    """Raw reward over whole games."""

    mean: float
    ci_low: float | None = Field(description="95% interval; null with one distinct episode")
    ci_high: float | None
    median: float
    min: float
    max: float
    distinct_episodes: int
    human_normalised: float | None = Field(description="0 is random play, 1 a human's")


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
