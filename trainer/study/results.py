"""What a study found: a row for each evaluated checkpoint, and summaries over training seeds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import cast

import numpy as np
from evalsvc_trainer.study.file import Study, Table, env_label
from pydantic import Field

from evalsvc.analysis.scores.aggregate import improvement, stratified_estimate
from evalsvc.analysis.scores.contrast import mean_estimate
from evalsvc.spec.base import Frozen
from evalsvc.spec.results.comparison import Estimate
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.training_run import TrainingRun
from evalsvc.store.evidence import Evidence

HEADINGS = {
    "score": "Score",
    "curve_area": "Area under the curve",
    "gap": "Gap",
    "exact_gap": "Exact gap",
    "steps_per_second": "Training steps/s",
    "ram_mb": "RAM, MB",
}
Measures = dict[str, float | None]
BySeed = dict[int, Measures]


class Row(Frozen):
    env: str
    variant: str
    seed: int
    step: int
    score: float
    gap: float | None
    exact_gap: float | None
    mean_q: float | None
    mean_return: float | None
    training_steps_per_second: float = Field(description="From step 0 to this one")
    training_ram_bytes: int = Field(description="The most seen up to this step")
    run_id: str

    @property
    def measures(self) -> Measures:
        return {
            "score": self.score,
            "gap": self.gap,
            "exact_gap": self.exact_gap,
            "steps_per_second": self.training_steps_per_second,
            "ram_mb": self.training_ram_bytes / 1e6,
        }

    @classmethod
    def of(cls, variant: str, training: TrainingRun, run: Run, step: int) -> "Row":
        so_far = [point for point in training.curve if point.step <= step] or [training.curve[0]]
        return cls(
            env=env_label(training.env_id, cast(Table, training.settings.get("env_kwargs", {}))),
            variant=variant,
            seed=training.seed,
            step=step,
            score=run.score.mean,
            gap=run.gap.mean,
            exact_gap=run.gap.exact,
            mean_q=run.gap.mean_q,
            mean_return=run.gap.mean_return,
            training_steps_per_second=so_far[-1].step / so_far[-1].wall_seconds,
            training_ram_bytes=max(point.ram_bytes for point in so_far),
            run_id=run.run_id,
        )


@dataclass(frozen=True, slots=True)
class Finished:
    """One cell's result."""

    evidence: list[Evidence]
    """The training's, then that of each kept evaluation, ending with the last step's."""
    rows: list[Row]

    @property
    def training(self) -> TrainingRun:
        return cast(TrainingRun, self.evidence[0].record)

    @property
    def runs(self) -> list[Run]:
        return [cast(Run, one.record) for one in self.evidence[1:]]


class Summary(Frozen):
    """One variant on one env. Intervals are Student's, over training seeds.

    A measure that any seed lacks is left out, since the remaining seeds would be a biased few.
    """

    env: str
    variant: str
    seeds: int
    measures: dict[str, Estimate]
    differences: dict[str, Estimate] = Field(description="From the first variant, paired by seed")
    improvement: Estimate | None = Field(
        description="The chance that a run's last score beats one of the first variant's"
    )


class StudyResult(Frozen):
    title: str
    summaries: tuple[Summary, ...]
    rows: tuple[Row, ...]
    failures: tuple[str, ...] = Field(description="Cells with no result, each with its cause")
    cells: int = Field(description="In the whole grid")
    machines: dict[str, int] = Field(description="How many finished cells each kind trained")


def study_result(
    study: Study, done: Mapping[str, Finished], failures: Mapping[str, str]
) -> StudyResult:
    """Of the cells done so far. Both mappings are by the cell's name."""
    finished = [done[cell.name] for cell in study.cells if cell.name in done]
    return StudyResult(
        title=study.title,
        summaries=_summaries([one.rows for one in finished]),
        rows=tuple(row for one in finished for row in one.rows),
        failures=tuple(f"{name}: {cause}" for name, cause in sorted(failures.items())),
        cells=len(study.cells),
        machines=Counter(
            "cuda" if one.training.device == "cuda" else one.training.host["cpu"]
            for one in finished
        ),
    )


def _summaries(curves: Sequence[Sequence[Row]]) -> tuple[Summary, ...]:
    envs: dict[str, dict[str, BySeed]] = defaultdict(lambda: defaultdict(dict))
    for curve in curves:
        last = curve[-1]
        area = fmean(row.score for row in curve) if len(curve) > 1 else None  # evenly spaced
        envs[last.env][last.variant][last.seed] = last.measures | {"curve_area": area}
    summaries = []
    for env, variants in envs.items():
        first = next(iter(variants.values()))
        for variant, seeds in variants.items():
            differences = {} if seeds is first else estimates(_less(seeds, first))
            summaries.append(
                Summary(
                    env=env,
                    variant=variant,
                    seeds=len(seeds),
                    measures=estimates(seeds),
                    differences=differences,
                    improvement=None if seeds is first else _chance(*map(_scores, (seeds, first))),
                )
            )
    return tuple(summaries)


def _scores(seeds: BySeed) -> tuple[float | None, ...]:
    return tuple(measures["score"] for measures in seeds.values())


@cache  # the summary is written anew after each cell
def _chance(ours: tuple[float, ...], theirs: tuple[float, ...]) -> Estimate:
    return stratified_estimate(improvement, np.array(ours)[:, None], np.array(theirs)[:, None])


def _less(ours: BySeed, theirs: BySeed) -> BySeed:
    return {
        seed: {
            name: None if value is None or (other := theirs[seed][name]) is None else value - other
            for name, value in measures.items()
        }
        for seed, measures in ours.items()
        if seed in theirs
    }


def estimates(seeds: BySeed) -> dict[str, Estimate]:
    """Of each measure that every seed has."""
    found = {}
    for name in next(iter(seeds.values()), ()):
        values = [value for measures in seeds.values() if (value := measures[name]) is not None]
        if len(values) == len(seeds):
            found[name] = mean_estimate(values, list(seeds))
    return found
