"""How often a score's 95% interval holds the true mean, and how wide it is beside Student's.

    python -m benchmarks.gate_intervals

The table in docs/gates.md comes from it.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator
from scipy.special import stdtrit

from benchmarks.gate_simulation import SAMPLES
from evalsvc.analysis.scores.intervals import mean_ends
from evalsvc.analysis.scores.ranges import UNBOUNDED, USUAL_LAPSES, Range
from evalsvc.spec.episode import Doubles

EPISODES = (10, 30, 100)


@dataclass(frozen=True)
class Scores:
    name: str
    limits: Range
    mean: float
    draw: Callable[[Generator, tuple[int, int]], Doubles]
    lapse: float | None = None


@dataclass(frozen=True)
class Coverage:
    ours: float
    students: float
    width: float
    """Our mean width over Student's."""


def resampled(name: str, limits: Range, sample: Doubles) -> Scores:
    return Scores(name, limits, float(sample.mean()), lambda rng, size: rng.choice(sample, size))


def collapsing(percent: int) -> Scores:
    sample = np.where(np.arange(100) < percent, 0.0, 500.0)
    return resampled(f"500, or 0 in {percent}%", (0, 500), sample)


def cases() -> Iterator[Scores]:
    measured = {
        name: np.array(one["scores"]) for name, one in json.loads(SAMPLES.read_text()).items()
    }
    yield from map(collapsing, (2, 10, 50))
    yield resampled("Pong, DQN", (-21, 21), measured["Pong, DQN"])
    yield Scores("Normal", UNBOUNDED, 0, lambda rng, size: rng.normal(size=size))
    for limits in (UNBOUNDED, (0, math.inf)):
        yield Scores(
            "Lognormal, sigma 1", limits, math.exp(0.5), lambda rng, size: rng.lognormal(size=size)
        )
    for name in (name for name in measured if name.startswith("LunarLander")):
        lander = resampled(name, UNBOUNDED, measured[name])
        yield replace(lander, lapse=USUAL_LAPSES["LunarLander-v3"])


def coverage(case: Scores, episodes: int, trials: int) -> Coverage:
    scores = case.draw(np.random.default_rng(0), (trials, episodes))
    low, high = mean_ends(scores, case.limits, case.lapse)
    reach = stdtrit(episodes - 1, 0.975) * scores.std(axis=1, ddof=1) / math.sqrt(episodes)
    return Coverage(
        ours=float(((low <= case.mean) & (case.mean <= high)).mean()),
        students=float((abs(scores.mean(axis=1) - case.mean) <= reach).mean()),
        width=float((high - low).mean() / (2 * reach).mean()),
    )


def main(trials: int = 10_000) -> None:
    print("| Scores | Known range | Holds the mean | Student's does | Width over Student's |")
    print("|---" * 5 + "|")
    for case in cases():
        found = [coverage(case, episodes, trials) for episodes in EPISODES]
        cells = [
            case.name,
            "none" if case.limits == UNBOUNDED else "{:g} to {:g}".format(*case.limits),
            " / ".join(f"{one.ours:.1%}" for one in found),
            " / ".join(f"{one.students:.0%}" for one in found),
            " / ".join(f"{one.width:.2f}" for one in found),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
