"""How often the score gate is wrong, and how many episodes it needs, on measured scores.

    python -m benchmarks.gate_simulation

Each trial draws episodes from the samples that `benchmarks.gate_scores` measured and gives them
to the gate's own test, with its defaults. The tables in docs/gates.md come from it.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.random import Generator

from evalsvc.analysis.scores.ranges import USUAL_RANGES, Range, estimated_range, known_range
from evalsvc.gating.score_gate import PILOT_EPISODES
from evalsvc.gating.score_rule import ScorePlan, ScoreRule, unseen_rate
from evalsvc.gating.sequential import Claim, Decision, decide, forecast
from evalsvc.spec.episode import Doubles
from evalsvc.spec.gate import SCORE_BUDGET, GateOptions, Margin
from evalsvc.spec.protocol import Protocol

SAMPLES = Path(__file__).with_name("gate_scores.json")
JUST_PAST = 1.001
ALPHA = GateOptions.model_fields["alpha"].default


@dataclass(frozen=True)
class Game:
    name: str
    protocol: Protocol
    scores: Doubles
    margin: Margin
    floor: float
    """What a collapsed episode scores."""

    @property
    def margin_points(self) -> float:
        return self.margin.points + self.margin.share * abs(float(self.scores.mean()))

    def score_range(self, rng: Generator) -> Range:
        pilot = rng.choice(self.scores, PILOT_EPISODES).tolist()
        return USUAL_RANGES.get(self.protocol.env_id) or estimated_range(
            known_range(self.protocol), pilot, None, self.margin.points
        )

    def claim(self, rng: Generator) -> Claim:
        plan = ScorePlan(
            alpha=ALPHA,
            budget=SCORE_BUDGET,
            score_range=self.score_range(rng),
            range_source="",
            population=None,
            rules=1,
        )
        return ScoreRule(plan, margin=self.margin).claim

    def pairs(self, rng: Generator, count: int, drop: float, collapse: bool) -> list[Doubles]:
        """Candidate and baseline scores whose true means differ by `drop` margins."""
        baseline = rng.choice(self.scores, count)
        lost = drop * self.margin_points / (self.scores.mean() - self.floor)
        if collapse:
            # The hardest case: the pairs are equal, but for rare episodes that lose everything.
            return [np.where(rng.random(count) < lost, self.floor, baseline), baseline]
        unrelated = rng.choice(self.scores, count)
        return [unrelated - lost * (unrelated - self.floor), baseline]


@dataclass(frozen=True)
class Rates:
    passed: float
    failed: float
    median_pairs: int


def games() -> Iterator[Game]:
    for name, sample in json.loads(SAMPLES.read_text()).items():
        protocol = Protocol.model_validate(sample["protocol"])
        margin, floor = (Margin(points=3), -21) if protocol.atari else (Margin(share=0.15), -881)
        yield Game(name, protocol, np.array(sample["scores"]), margin, floor)
    # A game that the gate knows nothing of, where a collapse is a fall of 20 standard deviations.
    unknown = protocol.model_copy(update={"env_id": "Unknown-v0", "atari": None})
    steady = np.random.default_rng(0).normal(100, 5, 2000)
    yield Game("Unknown game, steady", unknown, steady, Margin(share=0.05), 0)
    shaky = np.where(np.arange(len(steady)) % 20, steady, 0)
    yield Game("Unknown game, 5% collapse", unknown, shaky, Margin(share=0.05), 0)


def played_out(claim: Claim, candidate: Doubles, baseline: Doubles) -> Decision:
    """Later pairs never change a decision, so a long budget is read only as far as is needed."""
    decision = decide(claim, candidate[:SCORE_BUDGET], baseline[:SCORE_BUDGET])
    if decision.outcome == "undecided" and len(candidate) > SCORE_BUDGET:
        return decide(claim, candidate, baseline)
    return decision


def simulate(
    game: Game, drop: float, trials: int, *, collapse: bool = False, budget: int = SCORE_BUDGET
) -> Rates:
    rng = np.random.default_rng(0)
    decisions = [
        played_out(game.claim(rng), *game.pairs(rng, budget, drop, collapse)) for _ in range(trials)
    ]
    outcomes = [decision.outcome for decision in decisions]
    pairs = int(np.median([decision.episodes for decision in decisions]))
    return Rates(outcomes.count("pass") / trials, outcomes.count("fail") / trials, pairs)


def forecasts(game: Game, budget: int, trials: int) -> tuple[float, float]:
    """Of gates that are undecided after `budget` pairs: the share of forecasts that come true,
    and the median forecast over the pairs then needed. Candidates drop 0, 0.5 or 2 margins."""
    rng, came_true, excess = np.random.default_rng(0), [], []
    for drop in islice(cycle((0, 0.5, 2)), trials):
        claim, first = game.claim(rng), game.pairs(rng, budget, drop, False)
        if (decision := decide(claim, *first)).outcome != "undecided":
            continue
        if more := forecast(replace(claim, score_range=decision.score_range), *first):
            scores = np.array(first)
            while decision.outcome == "undecided" and decision.episodes < budget + more:
                block = min(4 * decision.episodes, budget + more - decision.episodes)
                scores = np.hstack([scores, game.pairs(rng, block, drop, False)])
                decision = decide(claim, *scores)
            came_true.append(decision.outcome != "undecided")
            excess.append(more / (decision.episodes - budget))
    return float(np.mean(came_true)), float(np.median(excess))


def unseen_collapses(trials: int) -> tuple[float, float]:
    """For collapses far below the assumed range, in candidates just past the margin: the share
    that pass, and the share that pass with a verdict that rules out their true rate."""
    steady = next(game for game in games() if game.name == "Unknown game, steady")
    game, rng, passes, untrue = replace(steady, floor=-1000), np.random.default_rng(0), 0, 0
    rate = JUST_PAST * game.margin_points / (game.scores.mean() - game.floor)
    for _ in range(trials):
        decision = decide(game.claim(rng), *game.pairs(rng, SCORE_BUDGET, JUST_PAST, True))
        if decision.outcome == "pass":
            passes += 1
            hidden = decision.score_range[0] > game.floor
            untrue += hidden and unseen_rate(decision.episodes, ALPHA) < rate
    return passes / trials, untrue / trials


def main(trials: int = 2000) -> None:
    print("| Scores | Mean (sd) | Margin | Just past it, passed | By collapse, passed ", end="")
    print("| Equal, failed | Equal, passed |\n" + "|---" * 7 + "|")
    for game in games():
        spread, rare = (simulate(game, JUST_PAST, trials, collapse=c) for c in (False, True))
        equal = simulate(game, 0, trials)
        print(
            f"| {game.name} | {game.scores.mean():.1f} ({game.scores.std():.1f}) | {game.margin} "
            f"| {spread.passed:.1%} | {rare.passed:.1%} | {equal.failed:.1%} | {equal.passed:.1%} |"
        )
    passed, untrue = unseen_collapses(trials)
    print(f"\nCollapses to -1000: {passed:.1%} passed; {untrue:.1%} ruled out the true rate.")
    drops = (-1, 0, 0.5, 1.5, 2, 3, 5)
    print("\n| True drop, in margins | " + " | ".join(map(str, drops)) + " |\n" + "|---" * 8 + "|")
    for game in games():
        needs = [simulate(game, drop, trials // 20, budget=4000).median_pairs for drop in drops]
        print(f"| {game.name} | " + " | ".join(map(str, needs)) + " |")
    print("\n| Forecasts that came true (over the need) | After 10 pairs | After 30 | After 100 |")
    print("|---" * 4 + "|")
    for game in games():
        found = [forecasts(game, budget, trials // 5) for budget in (10, 30, 100)]
        cells = " | ".join(f"{true:.0%} ({excess:.1f}x)" for true, excess in found)
        print(f"| {game.name} | {cells} |")


if __name__ == "__main__":
    main()
