"""Prints the tables of docs/claims.md that a study's summary lacks, from its results.csv."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from evalsvc.report.markdown import as_table
from evalsvc.spec.episode import Doubles

EVIDENCE = Path(__file__).parents[1] / "evidence"
LOWEST_SCORES = {"CartPole": 0, "Acrobot": -500}
GOALS = {"CartPole": 450, "Acrobot": -100, "MountainCar": -130}
Curves = dict[str, dict[str, Doubles]]
"""By game and variant, one column's values as [seeds, saved steps]."""
Table = Iterator[Sequence[str]]


def curves(study: str, column: str) -> Curves:
    found: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(lambda: defaultdict(dict))
    with (EVIDENCE / study / "results.csv").open() as file:
        for row in csv.DictReader(file):
            game = row["env"].removeprefix("ALE/").rpartition("-")[0]
            seeds = found[game][row["variant"]]
            seeds.setdefault(row["seed"], []).append(float(row[column] or "nan"))
    return {
        game: {variant: np.array([*seeds.values()]) for variant, seeds in variants.items()}
        for game, variants in found.items()
    }


def fieller(ours: Doubles, theirs: Doubles) -> tuple[float, float] | None:
    """The ratios r for which a t-test of ours - r * theirs keeps a mean of 0, at 95%.

    They have no bounds if the mean of `theirs` may be 0. A symmetric interval would hide that.
    """
    means = ours.mean(), theirs.mean()
    errors = np.cov(ours, theirs) / len(ours) * stats.t.ppf(0.975, len(ours) - 1) ** 2
    (constant, cross), (_, square) = np.outer(means, means) - errors
    if square <= 0:
        return None
    reach = np.sqrt(cross**2 - square * constant)
    return (cross - reach) / square, (cross + reach) / square


def ratio(ours: Doubles, theirs: Doubles, digits: int = 2) -> str:
    """Of the means over seeds, paired by seed."""
    ends = fieller(ours, theirs)
    interval = " to ".join(f"{end:.{digits}f}" for end in ends) if ends else "unbounded"
    return f"{ours.sum() / theirs.sum():.{digits}f} ({interval})"


def mean(values: Doubles, digits: int = 1) -> str:
    return ratio(values, np.ones(len(values)), digits)


def breakout_series() -> Table:
    names = ("dqn", "double", "dueling-double")
    scores, gaps, beliefs, returns = (
        [curves("breakout-series", column)["Breakout"][name] for name in names]
        for column in ("score", "gap", "mean_q", "mean_return")
    )
    finals = [one[:, -1] for one in scores]
    yield ["", *names]
    yield ["Each seed's score", *(", ".join(f"{x:.1f}" for x in final) for final in finals)]
    for label, values, digits in (
        ("Score", finals, 1),
        ("Area under the curve", [one.mean(axis=1) for one in scores], 1),
        ("Gap over training", [one.mean(axis=1) for one in gaps], 2),
    ):
        yield [label, *(mean(one, digits) for one in values)]
        yield ["/ dqn", "", *(ratio(one, values[0]) for one in values[1:])]
    pairs = zip(beliefs, returns, strict=True)
    yield ["Q / return over training", *(ratio(q.mean(axis=1), r.mean(axis=1)) for q, r in pairs)]


def widened_net() -> Table:
    """It has only the last seed, so the others' last seed stands beside it."""
    columns = [curves("breakout-series", column)["Breakout"] for column in ("score", "gap")]
    yield ["Seed 33", "Score", "Area under the curve", "Gap over training"]
    for name in ("double", "double-wide", "dueling-double"):
        score, gap = (column[name][-1] for column in columns)
        yield [name, f"{score[-1]:.1f}", f"{score.mean():.1f}", f"{gap.mean():.2f}"]


def overestimation() -> Table:
    gaps, beliefs, returns = (
        curves("overestimation-deep", column) for column in ("gap", "mean_q", "mean_return")
    )
    yield ["", *gaps]
    for span, start in (("over training", 0), ("in the second half", 5)):
        areas = [{n: gap[:, start:].mean(axis=1) for n, gap in g.items()} for g in gaps.values()]
        for name in ("dqn", "double"):
            yield [f"Gap {span}, {name}", *(mean(area[name]) for area in areas)]
        yield ["double / dqn", *(ratio(area["double"], area["dqn"]) for area in areas)]
    for label, values in (("Q", beliefs), ("Return", returns)):
        yield [f"{label} at the last step, dqn", *(mean(v["dqn"][:, -1]) for v in values.values())]


def cartpole_values() -> Table:
    beliefs, returns = (
        curves("rainbow-ablation", column)["CartPole"]["dqn"]
        for column in ("mean_q", "mean_return")
    )
    yield ["dqn on CartPole", "Q / return"]
    yield ["Over training", ratio(beliefs.mean(axis=1), returns.mean(axis=1))]
    yield ["At the last step", ratio(beliefs[:, -1], returns[:, -1])]


def areas_against(study: str, baseline: str | None) -> Table:
    """With no baseline, each CVaR variant is set against the same checkpoints without it."""
    areas = _areas(study)
    yield [
        "Variant",
        *(label for game in areas for label in (game, f"/ {baseline or 'by the mean'}")),
    ]
    for name in next(iter(areas.values())):
        other = baseline or name.removesuffix("-cvar")
        cells = (
            (mean(area[name], 0), "" if name == other else ratio(area[name], area[other]))
            for area in areas.values()
        )
        yield [name, *(cell for pair in cells for cell in pair)]


def rainbow_and_dqn() -> Table:
    areas = _areas("rainbow-ablation")
    yield ["", *areas]
    yield ["rainbow / dqn", *(ratio(area["rainbow"], area["dqn"]) for area in areas.values())]
    shares = (
        ratio(area["double-priorities-n-step"] - area["dqn"], area["rainbow"] - area["dqn"])
        for area in areas.values()
    )
    yield ["double-priorities-n-step's share of that gain", *shares]


def dueling_cost() -> Table:
    speeds, peaks = (
        {name: one[:, -1] for name, one in curves("breakout-speed", column)["Breakout"].items()}
        for column in ("training_steps_per_second", "training_ram_bytes")
    )
    yield ["Variant", "Steps/s", "/ double", "Peak MB"]
    for name, speed in speeds.items():
        share = "" if name == "double" else ratio(speed, speeds["double"])
        yield [name, mean(speed, 0), share, f"{peaks[name].mean() / 1e6:.0f}"]


def memory_and_novelty(game: str, full: str, bar: float, digits: int) -> Table:
    """The agents that lack a part may have only the first seeds. Differences use those."""
    finals = {
        name: scores[:, -1]
        for study in ("memory-and-novelty", "parts-off")
        for name, scores in curves(study, "score")[f"evalsvc/{game}"].items()
    }
    yield [game, "Each seed's score", f"Share that reach {bar}", f"{full} less this"]
    for name, final in finals.items():
        reached = int((final >= bar).sum())
        low, high = stats.binomtest(reached, len(final)).proportion_ci()
        gain = finals[full][: len(final)] - final
        yield [
            name,
            ", ".join(f"{score:z.{digits}f}" for score in final),
            f"{reached} of {len(final)} ({low:.0%} to {high:.0%})",
            mean(gain, digits) if gain.any() and len(gain) > 1 else "",
        ]


def presets() -> Table:
    finals = {
        game: {name: scores[:, -1] for name, scores in variants.items()}
        for game, variants in curves("presets", "score").items()
    }
    yield ["", *(f"{game}, goal {goal}" for game, goal in GOALS.items()), "Reach the goal"]
    for name in finals["CartPole"]:
        scores = [finals[game][name] for game in GOALS]
        reached = np.concatenate([finals[game][name] >= goal for game, goal in GOALS.items()])
        yield [name, *map(_each, scores), f"{reached.sum()} of {len(reached)}"]


def search(study: str) -> Table:
    [variants] = curves(study, "score").values()
    searched, alone = variants["muzero"], variants["muzero-policy-head"]
    yield [study, "With search", "Policy head", "Search less head"]
    yield ["Each seed's score", _each(searched[:, -1]), _each(alone[:, -1]), ""]
    each = (searched, alone, searched - alone)
    yield ["Score", *(mean(scores[:, -1], 0) for scores in each)]
    yield ["Area under the curve", *(mean(scores.mean(axis=1), 0) for scores in each)]


def _each(scores: Doubles) -> str:
    return ", ".join(f"{score:.0f}" for score in scores)


def _areas(study: str) -> Curves:
    return {
        game: {name: curve.mean(axis=1) - LOWEST_SCORES[game] for name, curve in variants.items()}
        for game, variants in curves(study, "score").items()
    }


def tables() -> Iterable[str]:
    for table in (
        breakout_series(),
        widened_net(),
        overestimation(),
        cartpole_values(),
        areas_against("rainbow-ablation", "rainbow"),
        rainbow_and_dqn(),
        areas_against("dueling-variants", "dqn"),
        areas_against("distributional", None),
        dueling_cost(),
        memory_and_novelty("CartPoleNoVelocity", "r2d2", 400, 0),
        memory_and_novelty("DeepSea", "ngu", 0.9, 2),
        presets(),
        search("muzero-cartpole"),
        search("muzero-lunarlander"),
    ):
        yield as_table(list(table))


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
