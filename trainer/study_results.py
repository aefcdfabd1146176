"""What a study found: a row for each evaluated checkpoint, and summaries over training seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import Field

from evalsvc.analysis.contrast import mean_estimate
from evalsvc.api.compare_groups import compare_groups
from evalsvc.spec.base import Frozen
from evalsvc.spec.comparison import Estimate, GroupComparison
from evalsvc.spec.run import Run
from evalsvc.spec.training_run import TrainingRun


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
    training_run_id: str

    @classmethod
    def of(cls, variant: str, training: TrainingRun, run: Run, step: int) -> "Row":
        so_far = [point for point in training.curve if point.step <= step] or [training.curve[0]]
        return cls(
            env=training.env_id,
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
            training_run_id=training.run_id,
        )


class Summary(Frozen):
    """One variant on one env. Intervals are Student's, over training seeds.

    A measure that any seed lacks is left out, since the remaining seeds would be a biased few.
    """

    env: str
    variant: str
    seeds: int
    measures: dict[str, Estimate]
    differences: dict[str, Estimate] = Field(description="From the first variant, paired by seed")


class StudyResult(Frozen):
    title: str
    summaries: tuple[Summary, ...]
    comparisons: tuple[GroupComparison, ...] = Field(description="Of last checkpoints' scores")
    rows: tuple[Row, ...]
    failures: tuple[str, ...] = Field(description="Cells with no result, each with its cause")


BySeed = dict[int, dict[str, float | None]]


def summarise(rows: Sequence[Row]) -> tuple[Summary, ...]:
    """`rows` are in the study's order, and each cell's in the order of its steps."""
    cells: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
    for row in rows:
        cells[row.env, row.variant, row.seed].append(row)
    envs: dict[str, dict[str, BySeed]] = defaultdict(lambda: defaultdict(dict))
    for (env, variant, seed), curve in cells.items():
        envs[env][variant][seed] = _measures(curve)
    summaries = []
    for env, variants in envs.items():
        first = next(iter(variants.values()))
        for variant, seeds in variants.items():
            differences = {} if seeds is first else _estimates(_less(seeds, first))
            summaries.append(
                Summary(
                    env=env,
                    variant=variant,
                    seeds=len(seeds),
                    measures=_estimates(seeds),
                    differences=differences,
                )
            )
    return tuple(summaries)


def compare_last(rows: Sequence[Row], runs: Mapping[str, Run]) -> tuple[GroupComparison, ...]:
    """For each protocol, its variants' last checkpoints as `evalsvc compare --group` has them."""
    last = {(row.env, row.variant, row.seed): runs[row.run_id] for row in rows}
    protocols: dict[str, dict[str, dict[str, Run]]] = defaultdict(lambda: defaultdict(dict))
    for (_, variant, _), run in last.items():
        # Two seeds can end on one model, which `compare` takes only once.
        protocols[run.protocol_id][variant][run.model.sha256] = run
    return tuple(
        compare_groups({variant: list(models.values()) for variant, models in groups.items()})
        for groups in protocols.values()
        if len(groups) > 1
    )


def _measures(curve: Sequence[Row]) -> dict[str, float | None]:
    last = curve[-1]
    return {
        "score": last.score,
        "curve_area": fmean(row.score for row in curve),  # checkpoints are evenly spaced
        "gap": last.gap,
        "exact_gap": last.exact_gap,
        "steps_per_second": last.training_steps_per_second,
        "ram_mb": last.training_ram_bytes / 1e6,
    }


def _less(ours: BySeed, theirs: BySeed) -> BySeed:
    return {
        seed: {
            name: None if value is None or (other := theirs[seed][name]) is None else value - other
            for name, value in measures.items()
        }
        for seed, measures in ours.items()
        if seed in theirs
    }


def _estimates(seeds: BySeed) -> dict[str, Estimate]:
    estimates = {}
    for name in next(iter(seeds.values()), ()):
        values = [value for measures in seeds.values() if (value := measures[name]) is not None]
        if len(values) == len(seeds):
            estimates[name] = mean_estimate(values, list(seeds))
    return estimates
