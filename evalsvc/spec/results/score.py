"""A run's score, and how a gate tested one."""

from typing import Literal

from pydantic import Field

from evalsvc.spec.base import Frozen, added

CUT_SHORT = "cut short by the step cap"


class Score(Frozen):
    """Raw reward over whole games, unless a cap cut them short."""

    mean: float
    ci_low: float | None = Field(description="95% interval; null where the scores give none")
    ci_high: float | None
    median: float
    min: float
    max: float
    distinct_episodes: int
    human_normalised: float | None = Field(description="0 is random play, 1 a human's")
    cut_short: int = added(0, "Episodes that a cap ended before the game's own rules did")
    stated_range: tuple[float, float] | None = added(None, "Of one episode, by --score-range")
    gate_low: float | None = added(None, "A gate showed that the mean is at least this")
    gate_high: float | None = added(None, "A gate showed that the mean is at most this")


class InfoFigure(Frozen):
    """The mean of one key's last value in each episode. True counts as 1."""

    mean: float
    ci_low: float | None = Field(description="95% interval; null where the values give none")
    ci_high: float | None
    episodes: int = Field(description="Those that reported it")


class ScoreTest(Frozen):
    """How a score rule was decided."""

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
    outside_range: int = Field(default=0, description="Those that made the range wider")
    collapse_rate: float | None = added(
        None, "Where the range is assumed: a larger share of episodes outside it is ruled out"
    )
    candidate_mean: float | None = None
    baseline_mean: float | None = None
    pass_evidence: float | None = Field(default=None, description="Passes at 1 / alpha")
    fail_evidence: float | None = Field(
        default=None, description="Fails at 1 / alpha, or 2 / alpha with two score rules"
    )
    more_episodes: int | None = Field(
        default=None, description="If undecided, how many more would settle it nine times in ten"
    )
