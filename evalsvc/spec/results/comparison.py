"""The results of `compare` and `verify`."""

from typing import Any, Literal

from pydantic import Field

from evalsvc.spec.base import Frozen, added
from evalsvc.spec.results.score import InfoFigure
from evalsvc.spec.results.tabular import Tabular


class Estimate(Frozen):
    value: float
    ci_low: float | None = Field(description="95% interval; null where the data cannot give one")
    ci_high: float | None
    cut_short: bool = added(False, "It rests on scores that a cap on steps cut short")

    def row(self, name: str) -> dict[str, Any]:
        """Its columns in a frame."""
        own = "" if name in ("score", "value") else f"{name}_"
        return {name: self.value} | {own + key: value for key, value in self if key != "value"}


class Entry(Frozen):
    """One compared run."""

    name: str = Field(description="The checkpoint's path")
    run_id: str
    episodes: int
    score: Estimate
    info: dict[str, InfoFigure] = added({}, "By key of the environment's `info`")

    def row(self) -> dict[str, Any]:
        return self.model_dump(include={"name", "run_id", "episodes"}) | self.score.row("score")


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


class PairComparison(Tabular):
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

    def _rows(self) -> list[dict[str, Any]]:
        difference = {"name": "second less first", "episodes": self.pairs}
        return [
            self.first.row(),
            self.second.row(),
            difference | self.score_difference.row("score"),
        ]


class Ranking(Tabular):
    kind: Literal["ranking"] = "ranking"
    entries: tuple[Entry, ...] = Field(description="Best first, on the seeds that chose")
    fresh_seed: int = Field(description="The first of the seeds that played no part in the choice")
    fresh_episodes: int
    fresh_score: Estimate | None = Field(description="The winner's, and the one to report")
    notes: tuple[str, ...]

    def _rows(self) -> list[dict[str, Any]]:
        rows = [entry.row() for entry in self.entries]
        if self.fresh_score:
            rows[0] |= self.fresh_score.row("fresh_score")
        return rows


class Group(Frozen):
    name: str
    run_ids: tuple[str, ...]
    scores: tuple[tuple[float, ...], ...] = Field(description="[runs, games], as rliable takes it")
    iqm: Estimate
    median: Estimate
    mean: Estimate
    optimality_gap: Estimate | None = added(None, "Mean shortfall from 1; null for raw scores")

    def statistics(self) -> dict[str, Estimate]:
        return {name: value for name, value in self if isinstance(value, Estimate)}


class Improvement(Frozen):
    group: str
    over: str
    probability: Estimate


class GroupComparison(Tabular):
    kind: Literal["groups"] = "groups"
    games: tuple[str, ...]
    units: Literal["human-normalised", "normalised", "raw"]
    groups: tuple[Group, ...]
    improvements: tuple[Improvement, ...]
    notes: tuple[str, ...]

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"group": group.name, "seeds": len(group.scores), "statistic": name, **one.row("value")}
            for group in self.groups
            for name, one in group.statistics().items()
        ]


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
