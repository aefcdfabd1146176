"""Plays a gate's score rules in small blocks until they are decided."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

from evalsvc.analysis.scores.ranges import (
    USUAL_RANGES,
    Range,
    estimated_range,
    known_range,
    widened,
)
from evalsvc.envs.starts import possible_episodes, start_of
from evalsvc.gating.baseline import GatedAgent
from evalsvc.gating.score_rule import BY_THE_RULES, ScorePlan, ScoreRule, next_step
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.options import MAX_EPISODES, EvaluateOptions
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.verdict import RuleResult
from evalsvc.system.errors import BadInput

USUAL_EPISODES: int = EvaluateOptions.model_fields["episodes"].default
PILOT_EPISODES = 10
PILOT_SEED = 2_000_000_000
"""Within 31 bits, since many environments take no larger seed."""
FEWEST_HELD_OUT = 2
FIRST_BLOCK = 8
UNPAIRED = "The environment does not repeat, so the two played different seeds."
WIDENED = ", then from scores beyond that"


def all_deterministic(*agents: GatedAgent | None) -> bool:
    """A network that is only a stored run has the candidate's protocol, and so its draws."""
    return all(
        not agent.is_function and (agent.playable is None or agent.playable.deterministic)
        for agent in agents
        if agent
    )


def gate_seeds(protocol: Protocol, deterministic: bool, first: int, budget: int) -> Sequence[int]:
    """Seeds in order, less those that are known to repeat an earlier episode."""
    possible = possible_episodes(protocol, deterministic)
    if possible is None:
        return range(first, first + budget)
    return list(islice(_new_starts(protocol, first), min(budget, possible)))


def pilot_seeds(first_tested: int) -> range:
    """Seeds that the gate never tests, whatever its budget, so its range owes nothing to those."""
    collides = -MAX_EPISODES < first_tested - PILOT_SEED < PILOT_EPISODES
    first = first_tested - PILOT_EPISODES if collides else PILOT_SEED
    return range(first, first + PILOT_EPISODES)


def _new_starts(protocol: Protocol, first: int) -> Iterator[int]:
    seen = set()
    for seed in count(first):
        if (start := start_of(protocol, True, seed)) not in seen:
            seen.add(start)
            yield seed


class ScoreGate:
    def __init__(
        self,
        options: GateOptions,
        candidate: GatedAgent,
        baseline: GatedAgent | None,
        seeds: Sequence[int],
    ) -> None:
        assert candidate.playable is not None
        self._options, self._seeds, self._workers = options, seeds, candidate.playable.pool.workers
        self._candidate, self._baseline = candidate, baseline
        self._protocol = candidate.playable.protocol

    def run(self) -> list[RuleResult]:
        """The verdicts depend on the scores in seed order, and never on the blocks' sizes."""
        plan = self._plan()
        while True:
            results = self._play(plan)
            if any(result.outcome == "fail" for result in results):
                return results
            # The other rule, or the stored run, can see episodes that a rule itself never used.
            kept = self._seeds[: episodes_to_keep(self._options, results)]
            ranges = {_range_used(result) for result in results}
            hull = min(low for low, _ in ranges), max(high for _, high in ranges)
            widest = widened(hull, [played.score for played in self._candidate.scores(kept)])
            if ranges == {widest}:
                return results
            source = plan.range_source.removesuffix(WIDENED) + WIDENED
            plan = replace(plan, score_range=widest, range_source=source)

    def _play(self, plan: ScorePlan) -> list[RuleResult]:
        options, baseline = self._options, self._baseline
        rules = [] if options.min_score is None else [ScoreRule(plan, options.min_score)]
        rules += [ScoreRule(plan, margin=options.max_drop)] if baseline else []
        pairs = len(self._seeds)
        if baseline and not baseline.playable:
            pairs = len(baseline.scores(self._seeds))
            if not pairs:
                raise BadInput(
                    f"The baseline has no episode to pair with seed {self._seeds[0]}, and its "
                    "model is not in this store. Leave out --seed, or name its checkpoint."
                )
        ends = [pairs if rule.margin else len(self._seeds) for rule in rules]
        results: dict[int, RuleResult] = {}
        undecided, played = list(range(len(rules))), 0
        while undecided and not any(result.outcome == "fail" for result in results.values()):
            played += self._block(played, [results[n] for n in undecided if n in results])
            results |= {n: self._judge(rules[n], min(played, ends[n]), False) for n in undecided}
            undecided = [
                n for n in undecided if results[n].outcome == "undecided" and played < ends[n]
            ]
        failures = [
            episodes_used(result) for result in results.values() if result.outcome == "fail"
        ]
        stop = min(failures, default=played)
        final = [self._judge(rules[n], min(stop, episodes_used(results[n]))) for n in results]
        return [self._advised(result, bool(failures), pairs) for result in final]

    def _judge(self, rule: ScoreRule, episodes: int, cautious: bool = True) -> RuleResult:
        seeds, baseline = self._seeds[:episodes], self._baseline
        ours = self._candidate.scores(seeds)
        theirs = baseline.scores(seeds) if baseline and rule.margin else []
        result = rule.judge(ours, theirs, cautious=cautious)
        if baseline and baseline.shift and rule.margin:
            return result.model_copy(update={"reason": f"{result.reason} {UNPAIRED}"})
        return result

    def _block(self, played: int, undecided: Sequence[RuleResult]) -> int:
        """As many as the nearest verdict seems to need, at most double, in whole rounds."""
        # An Atari episode takes seconds, so a spare one costs more than a small batch does.
        one_round = self._workers * (1 if self._protocol.atari else 8)
        needs = [one.test.more_episodes or played for one in undecided if one.test]
        wanted = max(played // 16, min(played, *needs) if needs else FIRST_BLOCK)
        return max(1, wanted // one_round) * one_round

    def _plan(self) -> ScorePlan:
        options, baseline = self._options, self._baseline
        score_range, source = self._range()
        stored = [played.score for played in baseline.stored.values()] if baseline else []
        if (wider := widened(score_range, stored)) != score_range:
            source += WIDENED
        return ScorePlan(
            alpha=options.alpha,
            budget=options.budget,
            score_range=wider,
            range_source=source,
            population=possible_episodes(
                self._protocol, all_deterministic(self._candidate, self._baseline)
            ),
            rules=(options.min_score is not None) + (baseline is not None),
        )

    def _range(self) -> tuple[Range, str]:
        options, agent = self._options, self._baseline or self._candidate
        known = known_range(self._protocol, options.score_range)
        if math.isfinite(known[1] - known[0]):
            return known, BY_THE_RULES if known == known_range(self._protocol) else "--score-range"
        altered = self._protocol.own_env or self._protocol.env_kwargs
        if self._protocol.env_id in USUAL_RANGES and not altered:
            return USUAL_RANGES[self._protocol.env_id], "the game's usual scores"
        if (
            possible_episodes(self._protocol, all_deterministic(self._candidate, self._baseline))
            == 1
        ):
            pilot = agent.scores(self._seeds)
        elif agent.playable:
            pilot = agent.scores(pilot_seeds(options.seed))
        else:
            held_out = min(PILOT_EPISODES, len(agent.stored) // 4)
            if held_out < FEWEST_HELD_OUT:
                raise BadInput(
                    f"The baseline has only {len(agent.stored)} episodes, too few to show this "
                    "game's range of scores. Evaluate it with more, or give --score-range."
                )
            pilot = [agent.stored.popitem()[1] for _ in range(held_out)]
        scores = [played.score for played in pilot]
        points = options.max_drop.points if options.max_drop else 0
        whose = "baseline" if self._baseline else "candidate"
        return (
            estimated_range(known, scores, options.min_score, points),
            f"{len(pilot)} pilot episodes of the {whose}",
        )

    def _advised(self, result: RuleResult, gate_failed: bool, pairs: int) -> RuleResult:
        if result.outcome != "undecided":
            return result
        if gate_failed:
            advice = "Play stopped because another rule failed."
        else:
            advice = next_step(result)
            if result.rule == "max-drop" and pairs < len(self._seeds):
                advice += (
                    " But the baseline has no more episodes and its model is not in this store: "
                    "name its checkpoint instead, or evaluate it with more --episodes."
                )
        return result.model_copy(update={"reason": f"{result.reason} {advice}"})


def episodes_used(result: RuleResult) -> int:
    return result.test.episodes if result.test else 0


def episodes_to_keep(options: GateOptions, results: Sequence[RuleResult]) -> int:
    """How many episodes the candidate's stored run holds, after these score rules."""
    if not results:
        return options.budget
    used = max(1, *map(episodes_used, results))
    if not options.checks_run or any(result.outcome == "fail" for result in results):
        return used
    if options.tests_info:
        return options.budget
    # The gap's interval is for a number of episodes that is fixed beforehand, and can be raised.
    return max(used, USUAL_EPISODES if options.max_gap is None else options.episodes)


def _range_used(result: RuleResult) -> Range:
    test = result.test
    assert test and test.score_low is not None and test.score_high is not None
    return test.score_low, test.score_high
