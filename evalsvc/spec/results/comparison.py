"""The results of `compare` and `verify`."""

from typing import Literal

from pydantic import Field

from evalsvc.spec.base import Frozen, added
from evalsvc.spec.results.score import InfoFigure


class Estimate(Frozen):
    value: float
    ci_low: float | None = Field(description="95% interval; null where the data cannot give one")
    ci_high: float | None
    cut_short: bool = added(False, "It rests on scores that a cap on steps cut short")


class Entry(Frozen):
    """One compared run."""

    name: str = Field(description="The checkpoint's path")
    run_id: str
    episodes: int
    score: Estimate
    info: dict[str, InfoFigure] = added({}, "By key of the environment's `info`")


class ChangedState(Frozen):
    """A state in which the two agents want different actions."""

    played_by: Literal["first", "second"]
    seed: int
    step: int
    actions: tuple[str, str]
    q: tuple[tuple[float, ...], tuple[float, ...]] = Field(
        description="Or a policy's probabilities"
    )
    regret: float = Field(description="What each loses of those by the other's action, summed")


class Parting(Frozen):
    seed: int
    step: int | None = Field(description="The first whose actions differ; null if none does")
    scores: tuple[float, float]


class PairComparison(Frozen):
    """Differences are the second agent less the first."""

    kind: Literal["pair"] = "pair"
    first: Entry
    second: Entry
    pairs: int = Field(description="Seeds that both played; with none, the runs are unpaired")
    score_difference: Estimate
    info_differences: dict[str, Estimate] = added({}, "For each key that both always reported")
    probability_of_improvement: float = Field(
        description="That an episode of the second beats one of the first; ties count half"
    )
    common_states: int
    action_disagreement: float | None = Field(description="Share of those with another greedy act")
    changed_states: tuple[ChangedState, ...]
    partings: tuple[Parting, ...]
    notes: tuple[str, ...]


class Ranking(Frozen):
    kind: Literal["ranking"] = "ranking"
    entries: tuple[Entry, ...] = Field(description="Best first, on the seeds that chose")
    fresh_seed: int = Field(description="The first of the seeds that played no part in the choice")
    fresh_episodes: int
    fresh_score: Estimate | None = Field(description="The winner's, and the one to report")
    notes: tuple[str, ...]


class Group(Frozen):
    name: str
    run_ids: tuple[str, ...]
    scores: tuple[tuple[float, ...], ...] = Field(description="[runs, games], as rliable takes it")
    iqm: Estimate
    median: Estimate
    mean: Estimate


class Improvement(Frozen):
    group: str
    over: str
    probability: Estimate


class GroupComparison(Frozen):
    kind: Literal["groups"] = "groups"
    games: tuple[str, ...]
    units: Literal["human-normalised", "raw"]
    groups: tuple[Group, ...]
    improvements: tuple[Improvement, ...]
    notes: tuple[str, ...]


Comparison = PairComparison | Ranking | GroupComparison


class Check(Frozen):
    name: str
    status: Literal["ok", "mismatch", "skipped"]
    detail: str


class Verification(Frozen):
    """Checks in order, up to the first mismatch."""

    run_id: str | None = Field(description="Null where an edit has made the file unreadable")
    checks: tuple[Check, ...]

    @property
    def mismatch(self) -> Check | None:
        return next((check for check in self.checks if check.status == "mismatch"), None)
