"""What is wrong with an agent, in plain words, with the evidence and a next step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evalsvc.analysis.diagnostics.totals import StateTotals
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.network import Head
from evalsvc.spec.numbers import number
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.results.diagnostics import Diagnostics, Finding
from evalsvc.spec.results.measurements import Gap
from evalsvc.spec.results.run import EpisodeSummary, Run
from evalsvc.spec.results.score import Score

ONE_ACTION_SHARE = 0.99
ONE_ACTION_MIN_STATES = 30
TRUSTED_INTERVAL_EPISODES = 10
VALUE_BOUND_SLACK = 0.1
LARGE_GAP = 0.5
EDGE_MASS = 0.2
REWARD_RATIO = 1.5
DEAD_SHARE = 0.85
"""Good agents on simple tasks leave up to three quarters of their units unused."""
DEAD_MIN_STATES = 50
WAIT_FOR_A_SERVE = ("breakout", "tennis")

TITLES = {
    "memorised": "Memorised one game",
    "fragile": "Fragile",
    "stalled": "Stalled",
    "no_better_than_random": "No better than random",
    "one_action": "One action only",
    "duplicate_episodes": "Duplicate episodes",
    "impossible_values": "Values above what the rewards allow",
    "overestimation": "Large overestimation",
    "edge_mass": "Mass piled on the edge atoms",
    "reward_scale": "Rewards in other units",
    "dead_units": "Many dead units",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Symptoms:
    """All that the checks may look at."""

    protocol: Protocol
    training: TrainingFacts
    head: Head
    action_names: Sequence[str]
    episodes: Sequence[EpisodeSummary]
    score: Score
    gap: Gap
    totals: StateTotals
    diagnostics: Diagnostics
    random_margin: float = 0.0
    """How far above `diagnostics.random_score` random play's true mean may lie."""

    @property
    def has_q(self) -> bool:
        return self.head.kind != "policy"


def findings(symptoms: Symptoms) -> tuple[Finding, ...]:
    checks = (
        _stalled,
        _no_better_than_random,
        _one_action,
        _duplicate_episodes,
        _impossible_values,
        _overestimation,
        _edge_mass,
        _reward_scale,
        _dead_units,
    )
    return tuple(finding for check in checks if (finding := check(symptoms)))


def unchecked(run: Run) -> list[str]:
    """The checks that this run lacks the figures for, so that their silence says nothing."""
    diagnostics = run.diagnostics
    lacks = {
        "random play's score (add --diagnostics)": diagnostics.random_score is None,
        "the bound on values (it needs a gamma under 1)": run.training.gamma in (None, 1),
        "overestimation (the gap is not known)": run.gap.mean is None,
        "dead units (no hidden layer was found)": diagnostics.dead_share is None,
        "dead units (too few states; add --diagnostics)": diagnostics.dead_share is not None
        and not units_known(diagnostics),
    }
    return [check for check, lacking in lacks.items() if lacking]


def units_known(diagnostics: Diagnostics) -> bool:
    """On few distinct states every unit looks dead."""
    return (diagnostics.probe_states or 0) >= DEAD_MIN_STATES


def _some(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:5])) + (", ..." if len(numbers) > 5 else "")


def _estimate(figure: Score | Gap) -> str:
    mean, low, high = map(number, (figure.mean, figure.ci_low, figure.ci_high))
    return mean if figure.ci_low is None else f"{mean} (95% interval {low} to {high})"


def _stalled(s: Symptoms) -> Finding | None:
    stalled = [episode for episode in s.episodes if episode.stalled_steps]
    if not stalled:
        return None
    steps = sum(episode.stalled_steps for episode in stalled)
    share = steps / sum(episode.steps for episode in s.episodes)
    cause, next_step = "", "Watch the stall with evalsvc replay. --epsilon 0.01 can free it."
    atari, counts = s.protocol.atari, s.totals.stalled_action_counts
    fires = [counts[action] for action, name in enumerate(s.action_names) if "FIRE" in name]
    if atari and atari.serve == "none" and "FIRE" in s.action_names and not any(fires):
        waits = atari.game in WAIT_FOR_A_SERVE
        cause = " The game waits for FIRE, and it never serves." if waits else " It never fires."
        next_step = "Add --serve fire, which presses FIRE for it." + (
            "" if waits else " If the game does not wait for FIRE, --epsilon 0.01 can free it."
        )
    return Finding(
        code="stalled",
        message=f"The agent stalled in {len(stalled)} of {len(s.episodes)} episodes "
        f"({_some([episode.episode for episode in stalled])}): for {steps:,} steps, {share:.0%} "
        f"of the run, it saw only what it had seen before.{cause}",
        next_step=next_step,
    )


def _duplicate_episodes(s: Symptoms) -> Finding | None:
    copies = [episode.episode for episode in s.episodes if episode.duplicate_of is not None]
    if not copies:
        return None
    distinct = len(s.episodes) - len(copies)
    if all(e.stalled_steps for e in s.episodes if e.duplicate_of is not None):
        next_step = "They are alike because the agent stalls, so cure that first."
    elif s.protocol.atari and not s.protocol.atari.sticky_prob:
        next_step = (
            "Add variety with --protocol sticky, and see with --robustness whether the agent has "
            "memorised one game."
        )
    else:
        next_step = "Add variety with --epsilon 0.01, and check that the environment uses its seed."
    return Finding(
        code="duplicate_episodes",
        message=f"{len(copies)} of {len(s.episodes)} episodes ({_some(copies)}) repeat an earlier "
        f"one step for step, so the score rests on {distinct} distinct "
        f"{'game' if distinct == 1 else 'games'}.",
        next_step=next_step,
    )


def _one_action(s: Symptoms) -> Finding | None:
    counts, share = s.totals.best_action_counts, s.totals.top_action_share
    if share is None or share < ONE_ACTION_SHARE:
        return None
    if len(counts) == 1 or counts.sum() < ONE_ACTION_MIN_STATES:
        return None
    return Finding(
        code="one_action",
        message=f"The agent prefers one action, {s.action_names[int(counts.argmax())]}, in "
        f"{share:.1%} of {counts.sum():,} states, whatever it sees.",
        next_step="If it played better in training, check how the file was read with evalsvc "
        "inspect: a wrong input scale looks like this. Otherwise train it for longer.",
    )


def _no_better_than_random(s: Symptoms) -> Finding | None:
    score, random = s.score, s.diagnostics.random_score
    if random is None:
        return None
    # A few episodes give an interval so wide that a good agent's would reach random play too.
    trusted = score.distinct_episodes >= TRUSTED_INTERVAL_EPISODES
    reaches_random = trusted and score.ci_low is not None and score.ci_low <= random
    above = score.mean > random + s.random_margin
    if above and not reaches_random:
        return None
    return Finding(
        code="no_better_than_random",
        message=f"The agent is {'not surely' if above else 'no'} better than random: it scores "
        f"{_estimate(score) if above else number(score.mean)}, and random play scores about "
        f"{number(random)}.",
        next_step="Play more --episodes to tell."
        if above
        else "If it scored more in training, check the activation, input scale and "
        "preprocessing with evalsvc inspect. Otherwise train it for longer.",
    )


def _impossible_values(s: Symptoms) -> Finding | None:
    gamma, totals = s.training.gamma, s.totals
    if gamma is None or gamma == 1:
        return None
    if s.training.reward_clip:
        best, size, source = 1.0, 1.0, "A clipped reward"
    else:
        best = max(totals.max_reward, 0.0)
        if s.training.reward_clip is None and best > 0:
            best = max(best, 1.0)  # training may have kept only the sign
        size, source = max(best, -totals.min_reward), "The best reward in this run"
    bound = best / (1 - gamma)
    if size == 0 or totals.max_q <= bound + VALUE_BOUND_SLACK * size / (1 - gamma):
        return None
    return Finding(
        code="impossible_values",
        message=f"{'Q' if s.has_q else 'V'} reaches {number(totals.max_q)}, above what the rewards "
        f"allow. {source}, earned on every step with gamma {gamma:g}, is worth at most "
        f"{number(bound)}.",
        next_step="Check gamma, reward clipping and any reward shaping against training."
        + s.has_q
        * " If they are right, training has inflated Q: try Double DQN or a lower learning rate.",
    )


def _overestimation(s: Symptoms) -> Finding | None:
    gap = s.gap
    if gap.mean is None:
        return None
    # A ratio to the mean return blows up near zero, so the scale is at least one usual reward.
    reward = 1.0 if s.training.reward_clip else s.totals.reward_size.value or 1.0
    scale = max(math.sqrt(s.totals.squared_return.value or 0.0), reward)
    if gap.mean <= LARGE_GAP * scale or (gap.ci_low is not None and gap.ci_low <= 0):
        return None
    return Finding(
        code="overestimation",
        message=f"The agent overestimates by {_estimate(gap)}: it expects a return of "
        f"{number(gap.mean_q)} and gets {number(gap.mean_return)}.",
        next_step="See the worst state with evalsvc plot RUN --at overestimate -o FILE.png. Play "
        "unlike training's (epsilon, sticky actions) widens the gap; "
        + ("Double DQN narrows it." if s.has_q else "a critic learned from play with --sample."),
    )


def _edge_mass(s: Symptoms) -> Finding | None:
    mass = s.diagnostics.edge_mass
    if mass is None or mass < EDGE_MASS:
        return None
    return Finding(
        code="edge_mass",
        message=f"{mass:.0%} of the predicted probability is piled on the edge atoms, "
        f"{s.head.support[0]:g} and {s.head.support[-1]:g}. C51 can predict nothing beyond them.",
        next_step="Train with a wider v_min to v_max, scale the rewards, or use a quantile head.",
    )


def _reward_scale(s: Symptoms) -> Finding | None:
    ratio = s.diagnostics.reward_ratio
    if ratio is None or ratio <= 0 or 1 / REWARD_RATIO < ratio < REWARD_RATIO:
        return None
    return Finding(
        code="reward_scale",
        message=f"The real rewards are {ratio:.2g} times those that its model predicts, so its "
        "values, drift and gap are not in reward units.",
        next_step="If training divided the rewards by a number, set reward_scale to it in a spec. "
        "Otherwise the model has not learned the rewards yet.",
    )


def _dead_units(s: Symptoms) -> Finding | None:
    share, states = s.diagnostics.dead_share, s.diagnostics.probe_states or 0
    if share is None or share < DEAD_SHARE or not units_known(s.diagnostics):
        return None
    return Finding(
        code="dead_units",
        message=f"{share:.0%} of the hidden units are dead: each gives the same output on all "
        f"{states:,} probe states.",
        next_step="Check the input scale with evalsvc inspect. In training, lower the learning "
        "rate, add layer norm, or reset dormant units (ReDo).",
    )
