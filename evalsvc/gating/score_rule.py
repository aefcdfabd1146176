"""One score rule of a gate: its claim, its decision, and the reason in plain words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from evalsvc.analysis.scores.ranges import Range
from evalsvc.analysis.scores.summary import within_gate_bounds
from evalsvc.gating.sequential import Claim, Decision, decide, forecast, threshold
from evalsvc.spec.episode import Doubles
from evalsvc.spec.gate import GateOptions, Margin
from evalsvc.spec.results.run import Run
from evalsvc.spec.results.score import ScoreTest
from evalsvc.spec.results.verdict import Outcome, RuleResult

BY_THE_RULES = "the game's rules"
"""The source of a range that no score can leave."""


class Played(NamedTuple):
    score: float
    trace_sha256: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ScorePlan:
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
            paired=self.margin is not None,
            score_range=self.plan.score_range,
            pass_alpha=self.plan.alpha,
            fail_alpha=self.plan.alpha / self.plan.rules,
            population=self.plan.population,
        )

    def judge(
        self, candidate: Sequence[Played], baseline: Sequence[Played], *, cautious: bool = True
    ) -> RuleResult:
        """The rule on the episodes so far, of which it uses only as many as it needs."""
        agents = [candidate[: len(baseline)], baseline] if self.margin else [candidate]
        scores = np.zeros((2, len(agents[0])))
        scores[: len(agents)] = [[played.score for played in agent] for agent in agents]
        decision = decide(self.claim, *scores)
        scores = scores[:, : decision.episodes]
        more = None
        if decision.outcome == "undecided":
            claim = replace(self.claim, score_range=decision.score_range)
            more = forecast(claim, *scores, cautious=cautious)
        low, high = self.plan.score_range
        tested = scores[: len(agents)]
        traces = [
            [played.trace_sha256 for played in agent[: decision.episodes]] for agent in agents
        ]
        assumed = self.plan.range_source != BY_THE_RULES and not decision.exact
        test = ScoreTest(
            method="exact" if decision.exact else "betting",
            alpha=self.plan.alpha,
            budget=self.plan.budget,
            score_low=decision.score_range[0],
            score_high=decision.score_range[1],
            range_source=self.plan.range_source,
            possible_episodes=self.plan.population,
            episodes=decision.episodes,
            distinct_episodes=len(set(zip(*traces, strict=True))),
            outside_range=int(((tested < low) | (tested > high)).any(axis=0).sum()),
            collapse_rate=unseen_rate(decision.episodes, self.plan.alpha) if assumed else None,
            candidate_mean=scores[0].mean(),
            baseline_mean=scores[1].mean() if self.margin else None,
            pass_evidence=decision.pass_evidence,
            fail_evidence=decision.fail_evidence,
            more_episodes=more,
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
    if test.collapse_rate is None or outcome == "undecided":
        return caveats
    wider = f", widened to hold {test.outside_range} beyond it" if test.outside_range else ""
    assumption = (
        f"This assumes that no episode can score outside {test.score_low:.4g} to "
        f"{test.score_high:.4g} (from {test.range_source}{wider})."
    )
    ruled_out = (
        f"It has ruled out a collapse beyond that in more than {test.collapse_rate * 100:.3g}% of "
        "episodes, but not a rarer one."
    )
    return [*caveats, assumption, ruled_out] if outcome == "pass" else [*caveats, assumption]


def unseen_rate(episodes: int, alpha: float) -> float:
    """Anything commoner than this stays out of so many episodes less often than `alpha`."""
    return float(1 - alpha ** (1 / episodes))


def next_step(result: RuleResult) -> str:
    """What to do about a score rule that used up its budget."""
    test = result.test
    if test and test.more_episodes:
        return (
            f"Up to {test.more_episodes:,} more episodes should settle it: run again with "
            f"--episodes {test.episodes + test.more_episodes}, which goes on from those stored "
            "and stops as soon as it knows."
        )
    step = (
        "The scores so far are too near the limit to say how many more episodes would settle it: "
        "leave more room, or raise --episodes."
    )
    if result.rule == "max-drop":
        step += " For a baseline near zero, give --max-drop in points."
    return step


def agreeing(results: Sequence[RuleResult], run: Run) -> Run:
    """The candidate's run, with an interval that agrees with its score rules.

    Play that stops at a verdict leans towards it, so there the limit is the only honest bound.
    """
    score, low, high = run.score, None, None
    for result in results:
        test, limit = result.test, result.limit
        if not test or limit is None or score.ci_low is None or score.ci_high is None:
            continue
        if test.method == "exact":
            low = high = score.mean
            break
        if result.rule != "min-score" or test.alpha > 0.05:
            continue
        stopped_here = test.episodes == len(run.episodes)
        if (
            result.outcome == "pass"
            and limit < score.mean
            and (stopped_here or score.ci_low < limit)
        ):
            low = limit
        elif result.outcome == "fail" and score.mean < limit:
            high = math.nextafter(limit, -math.inf)
        elif result.outcome == "undecided":
            low = limit if limit < score.ci_low else None
            high = limit if limit > score.ci_high else None
    return run.model_copy(update={"score": within_gate_bounds(score, low, high)})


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
