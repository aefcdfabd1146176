"""Prints the tables of docs/claims.md that a study's summary lacks, from its results.csv."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from evalsvc.analysis.intervals import ratio_interval
from evalsvc.report.markdown import as_table
from evalsvc.spec.episode import Doubles

EVIDENCE = Path(__file__).parents[1] / "evidence"
LOWEST_SCORES = {"CartPole-v1": 0, "Acrobot-v1": -500}
Curves = dict[str, dict[str, Doubles]]
"""By env and variant, one column's values as [seeds, saved steps]."""


def curves(study: str, column: str) -> Curves:
    found: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    with (EVIDENCE / study / "results.csv").open() as file:
        for row in csv.DictReader(file):
            seeds = found[row["env"]][row["variant"]]
            seeds.setdefault(row["seed"], []).append(float(row[column] or "nan"))
    return {
        env: {variant: np.array([*seeds.values()]) for variant, seeds in variants.items()}
        for env, variants in found.items()
    }


def ratio(ours: Doubles, theirs: Doubles, digits: int = 2) -> str:
    """Of the means over seeds, paired by seed."""
    low, high = sorted(ratio_interval(ours, theirs, np.ones(len(ours), bool)))
    return f"{ours.sum() / theirs.sum():.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def mean(values: Doubles, digits: int = 1) -> str:
    return ratio(values, np.ones(len(values)), digits)


def overestimation() -> Iterator[Sequence[str]]:
    gaps, beliefs, returns = (
        curves("overestimation-deep", column) for column in ("gap", "mean_q", "mean_return")
    )
    yield ["", *gaps]
    areas = {env: {name: gap.mean(axis=1) for name, gap in gaps[env].items()} for env in gaps}
    for name in ("dqn", "double"):
        yield [f"Gap over training, {name}", *(mean(area[name]) for area in areas.values())]
    yield ["double / dqn", *(ratio(area["double"], area["dqn"]) for area in areas.values())]
    for label, values in (("Q", beliefs), ("Return", returns)):
        yield [f"{label} at the last step, dqn", *(mean(v["dqn"][:, -1]) for v in values.values())]


def breakout_series() -> Iterator[Sequence[str]]:
    names = ("dqn", "double", "dueling-double")
    scores, gaps, beliefs, returns = (
        [curves("breakout-series", column)["ALE/Breakout-v5"][name] for name in names]
        for column in ("score", "gap", "mean_q", "mean_return")
    )
    yield ["", *names]
    yield ["Each seed's score", *(", ".join(f"{x:.1f}" for x in one[:, -1]) for one in scores)]
    yield ["Score", *(mean(one[:, -1]) for one in scores)]
    yield ["Less dqn's", "", *(mean(one[:, -1] - scores[0][:, -1]) for one in scores[1:])]
    yield ["Area under the curve", *(mean(one.mean(axis=1)) for one in scores)]
    yield ["Gap over training", *(mean(one.mean(axis=1), 2) for one in gaps)]
    pairs = zip(beliefs, returns, strict=True)
    yield ["Q / return over training", *(ratio(q.mean(axis=1), r.mean(axis=1)) for q, r in pairs)]


def areas_against(study: str, baseline: str | None) -> Iterator[Sequence[str]]:
    """With no baseline, each CVaR variant is set against the same checkpoints without it."""
    areas = {env: _areas(env, variants) for env, variants in curves(study, "score").items()}
    yield [
        "Variant",
        *(label for env in areas for label in (env, f"/ {baseline or 'by the mean'}")),
    ]
    for name in next(iter(areas.values())):
        other = baseline or name.removesuffix("-cvar")
        cells = (
            (mean(area[name], 0), "" if name == other else ratio(area[name], area[other]))
            for area in areas.values()
        )
        yield [name, *(cell for pair in cells for cell in pair)]


def rainbow_and_dqn() -> Iterator[Sequence[str]]:
    scores, beliefs, returns = (
        curves("rainbow-ablation", column) for column in ("score", "mean_q", "mean_return")
    )
    yield ["", *scores]
    areas = [_areas(env, variants) for env, variants in scores.items()]
    yield ["rainbow / dqn", *(ratio(area["rainbow"], area["dqn"]) for area in areas)]
    last = ((beliefs[env]["dqn"][:, -1], returns[env]["dqn"][:, -1]) for env in scores)
    yield ["dqn's last Q / return", *(ratio(*pair) for pair in last)]


def _areas(env: str, variants: dict[str, Doubles]) -> dict[str, Doubles]:
    return {name: curve.mean(axis=1) - LOWEST_SCORES[env] for name, curve in variants.items()}


if __name__ == "__main__":
    for table in (
        breakout_series(),
        overestimation(),
        areas_against("rainbow-ablation", "rainbow"),
        rainbow_and_dqn(),
        areas_against("dueling-variants", "dqn"),
        areas_against("distributional", None),
    ):
        print(as_table([list(row) for row in table]), end="\n\n")
