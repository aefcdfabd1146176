"""One score rule of a gate: its claim, its decision, and the reason in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.scores.ranges import BY_THE_RULES, Range
from evalsvc.gating.sequential import Claim, Decision, decide, threshold
from evalsvc.spec.episode import Doubles
from evalsvc.spec.gate import GateOptions, Margin
from evalsvc.spec.results.score import ScoreTest
from evalsvc.spec.results.verdict import Outcome, RuleResult


class Played(NamedTuple):
    score: float
    trace_sha256: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ScorePlan:
    """Everything that is fixed before the first tested episode."""

    alpha: float
    budget: int
    score_range: Range
    range_source: str
    population: int | None
    rules: int
    """Any of them can fail the gate, so they share alpha for failing."""


@dataclass(frozen=True, slots=True)
class ScoreRule:
    plan: ScorePlan
    min_score: float = 0.0
    margin: Margin | None = None
    """Set for a rule against the baseline."""

    @property
    def claim(self) -> Claim:
        return Claim(
            points=self.margin.points if self.margin else -self.min_score,
            share=self.margin.share if self.margin else 0.0,
            candidate_range=self.plan.score_range,
            baseline_range=self.plan.score_range if self.margin else (0, 0),
            pass_alpha=self.plan.alpha,
            fail_alpha=self.plan.alpha / self.plan.rules,
            population=self.plan.population,
        )

    def judge(self, candidate: Sequence[Played], baseline: Sequence[Played]) -> RuleResult:
        """The rule on the episodes so far, of which it uses only as many as it needs."""
        sides = [candidate[: len(baseline)], baseline] if self.margin else [candidate]
        scores = np.zeros((2, len(sides[0])))
        scores[: len(sides)] = [[played.score for played in side] for side in sides]
        decision = decide(self.claim, *scores)
        scores = scores[:, : decision.episodes]
        low, high = self.plan.score_range
        tested = scores[: len(sides)]
        traces = [[played.trace_sha256 for played in side[: decision.episodes]] for side in sides]
        test = ScoreTest(
            method="exact" if decision.exact else "betting",
            alpha=self.plan.alpha,
            budget=self.plan.budget,
            score_low=low,
            score_high=high,
            range_source=self.plan.range_source,
            possible_episodes=self.plan.population,
            episodes=decision.episodes,
            distinct_episodes=len(set(zip(*traces, strict=True))),
            outside_range=int(((tested < low) | (tested > high)).any(axis=0).sum()),
            candidate_mean=scores[0].mean(),
            baseline_mean=scores[1].mean() if self.margin else None,
            pass_evidence=decision.pass_evidence,
            fail_evidence=decision.fail_evidence,
            more_episodes=decision.more_episodes,
        )
        return RuleResult(
            rule="max-drop" if self.margin else "min-score",
            outcome=decision.outcome,
            reason=" ".join([self._finding(decision, scores), *_caveats(test, decision.outcome)]),
            value=test.candidate_mean,
            limit=threshold(self.claim, scores[1].mean()),
            test=test,
        )

    def _finding(self, decision: Decision, scores: Doubles) -> str:
        ours, theirs = scores.mean(axis=1)
        count = f"{decision.episodes:,} {'pair' if self.margin else 'episode'}"
        count += "s" * (decision.episodes > 1)
        if self.margin:
            seen = f"{ours:.5g} against the baseline's {theirs:.5g} over {count}"
            holds = f"within {self.margin} of the baseline's"
            broken = f"more than {self.margin} below the baseline's"
        else:
            seen = f"{ours:.5g} over {count}"
            holds, broken = f"at least {self.min_score:g}", f"below {self.min_score:g}"
        if decision.outcome == "undecided":
            return f"Cannot yet tell whether the mean score is {holds}: {seen}."
        sure = "exactly" if decision.exact else f"with {100 - 100 * self.plan.alpha:g}% confidence"
        return (
            f"The mean score is {holds if decision.outcome == 'pass' else broken}, {sure}: {seen}."
        )


def _caveats(test: ScoreTest, outcome: Outcome) -> list[str]:
    caveats = []
    if test.possible_episodes == 1:
        caveats.append("This protocol allows only one distinct episode.")
    elif test.possible_episodes:
        caveats.append(
            f"This protocol allows at most {test.possible_episodes} distinct episodes, one for "
            "each no-op count, so none was played twice."
        )
    elif test.distinct_episodes <= test.episodes / 2:
        caveats.append(
            f"Only {test.distinct_episodes} of them are distinct, so this speaks for few "
            "situations; --epsilon adds variety."
        )
    if test.method == "exact":
        return caveats
    if test.outside_range:
        caveats.append(
            f"{test.outside_range} scored outside {test.score_low:g} to {test.score_high:g}, the "
            "range that the error rate assumes; set a wider --score-range."
        )
    elif outcome == "pass" and test.range_source != BY_THE_RULES:
        caveats.append(
            f"This assumes that no episode can score outside {test.score_low:.4g} to "
            f"{test.score_high:.4g} (from {test.range_source})."
        )
    return caveats


def next_step(result: RuleResult) -> str:
    """What to do about a score rule that used up its budget."""
    test = result.test
    if test and test.more_episodes:
        return (
            f"About {test.more_episodes:,} more episodes would settle it: run again with "
            f"--episodes {test.episodes + test.more_episodes}, which goes on from those stored."
        )
    step = "The score is too near the limit for more episodes to settle it: leave more room."
    if result.rule == "max-drop":
        step += " For a baseline near zero, give --max-drop in points."
    return step


def unchanged(options: GateOptions) -> RuleResult:
    """The rule against a baseline that is the same model."""
    return RuleResult(
        rule="max-drop",
        outcome="pass",
        reason="The candidate and the baseline are the same model, so no score can differ.",
        test=ScoreTest(
            method="identical",
            alpha=options.alpha,
            budget=options.budget,
            episodes=0,
            distinct_episodes=0,
        ),
    )
