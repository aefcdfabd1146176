"""How well `select` chooses, against a full grid, on simulated curves and on real training runs.

Regret is the best checkpoint's true mean less the chosen one's, as a share of the spread of means.
A real run's episodes are resampled from the committed studies, whose means then count as true.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np

from benchmarks.timing import ROOT, print_table
from evalsvc.comparison.halving import Outcomes, race
from evalsvc.store.bundle import evidence_in_file

GRID_EPISODES, DRAWN = 30, 200
Draw = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""True means [K], and the scores and steps of each checkpoint's episodes [K, DRAWN]."""


def simulated(shape: str, count: int = 50) -> Draw:
    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        skill = np.linspace(0.05, 1, count) ** 0.5 * rng.uniform(0.75, 1, count)
        if shape == "collapsing":
            skill[2 * count // 3 :] *= 0.2
        if shape == "in no order":
            skill = rng.permutation(skill)
        size, skill = (count, DRAWN), skill[:, None]
        if shape == "rare failures":  # as on CartPole, where a score is also a length
            scores = np.where(rng.random(size) < skill, 500, 60)
            return 60 + 440 * skill[:, 0], scores, scores
        sigma = 1.0 if shape == "heavy-tailed" else 0.4
        scores = 100 * skill * rng.lognormal(-(sigma**2) / 2, sigma, size)
        return 100 * skill[:, 0], scores, 200 + 10 * scores

    return draw


def resampled(study: str) -> Draw:
    """A cell has too few checkpoints, so 50 are drawn from all the cells of one game."""
    files = sorted((ROOT / "evidence" / study / "cells").rglob("*.jsonl.xz"))
    records = [one.record for file in files for one in evidence_in_file(file)]
    runs = sorted((one for one in records if one.kind == "evaluation"), key=_game)
    games = [list(of_game) for _, of_game in groupby(runs, _game)]

    def draw(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        game = games[rng.integers(len(games))]
        chosen = rng.choice(len(game), min(50, len(game)), replace=False)
        known = [np.array([(one.score, one.steps) for one in game[n].episodes]) for n in chosen]
        drawn = np.array([rng.choice(episodes, DRAWN) for episodes in known])
        return np.array([one[:, 0].mean() for one in known]), drawn[..., 0], drawn[..., 1]

    return draw


def _game(run) -> str:
    return run.protocol.env_id


def trial(draw: Draw, rng: np.random.Generator) -> tuple[float, float, float]:
    """The race's regret, the grid's, and the race's share of the grid's steps."""
    means, scores, steps = draw(rng)

    def play_to(left: Sequence[int], count: int) -> dict[int, Outcomes]:
        return {one: Outcomes(scores[one, :count], steps[one, :count]) for one in left}

    result = race(play_to, len(means), GRID_EPISODES)
    winner, fresh = result.ranking[0], slice(-GRID_EPISODES, None)
    spent = sum(one.steps.sum() for one in result.outcomes.values()) + steps[winner, fresh].sum()
    regrets = (means.max() - means[[winner, scores[:, fresh].mean(axis=1).argmax()]]) / np.ptp(
        means
    )
    return *regrets, spent / steps[:, fresh].sum()


def trials(draw: Draw, count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    return np.array([trial(draw, rng) for _ in range(count)])


def rows() -> Iterator[tuple[object, ...]]:
    shapes = ("rising", "collapsing", "in no order", "heavy-tailed", "rare failures")
    draws = {f"Simulated, {shape}": simulated(shape) for shape in shapes}
    draws |= {f"Simulated, {count} rising": simulated("rising", count) for count in (3, 10, 20)}
    studies = ("breakout-series", "overestimation-deep", "rainbow-ablation")
    draws |= {f"Study {study}": resampled(study) for study in studies}
    for name, draw in draws.items():
        found = trials(draw, 1000)
        ours, grid, share = found.mean(axis=0)
        yield name, f"{ours:.1%}", f"{grid:.1%}", f"{share:.0%}", f"{found[:, 2].max():.0%}"


if __name__ == "__main__":
    print_table(("Checkpoints", "Regret", "The grid's", "Share of steps", "At most"), rows())
