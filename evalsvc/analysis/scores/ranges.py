"""The lowest and highest score of one episode: by a game's rules, or assumed."""

import math
from collections.abc import Sequence

from evalsvc.spec.protocol import Protocol
from evalsvc.spec.reference_scores import REFERENCE_SCORES

Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)

ATARI_RANGES: dict[str, Range] = {
    "bowling": (0, 300),
    "boxing": (-100, 100),
    "double_dunk": (-27, 27),
    "fishing_derby": (-105, 105),
    "freeway": (0, 40),
    "pong": (-21, 21),
    "surround": (-10, 10),
    "tennis": (-24, 24),
}
# Of the 57 standard games, only these and the two-player ones above take points away.
ATARI_WITH_PENALTIES = {"ice_hockey", "pitfall", "private_eye", "skiing"}
ATARI_WITHOUT_PENALTIES = REFERENCE_SCORES.keys() - ATARI_WITH_PENALTIES - ATARI_RANGES.keys()
# LunarLander has no hard limits. This spans a perfect landing to a broken agent's usual crash.
USUAL_RANGES: dict[str, Range] = {"LunarLander-v3": (-900, 350)}
# Even a good agent now and then hovers until time runs out, which scores about this.
USUAL_LAPSES = {"LunarLander-v3": 100.0}
MARGINS_IN_SPAN = 4


def known_range(protocol: Protocol, stated: Range | None = None) -> Range:
    """What the game's rules and the user's `stated` range allow. An unknown end is infinite."""
    low, high = _by_the_rules(protocol)
    if stated and stated[0] < high and stated[1] > low:
        return max(low, stated[0]), min(high, stated[1])
    return low, high


def _by_the_rules(protocol: Protocol) -> Range:
    if protocol.own_env or any("reward" in option for option in protocol.env_kwargs):
        return UNBOUNDED
    if protocol.atari:
        only_gains = protocol.atari.game in ATARI_WITHOUT_PENALTIES
        return (0, math.inf) if only_gains else ATARI_RANGES.get(protocol.atari.game, UNBOUNDED)
    steps = protocol.max_steps
    ranges: dict[str, Range] = {
        "Acrobot": (-steps, 0),
        "Blackjack": (-1, 1.5),
        "CartPole": (0, steps),
        "CliffWalking": (-math.inf, 0),
        "CliffWalkingSlippery": (-math.inf, 0),
        "FrozenLake": (0, 1),
        "FrozenLake8x8": (0, 1),
        "MountainCar": (-steps, 0),
        "Taxi": (-10 * steps, 20),
        "evalsvc/RiskyArm": (-2, 6),
    }
    return ranges.get(protocol.env_id.rpartition("-v")[0], UNBOUNDED)


def estimated_range(
    known: Range, pilot: Sequence[float], min_score: float | None, margin: float
) -> Range:
    """`known`, with each infinite end set one span beyond the pilot, zero and the minimum score.

    Zero is included because a collapsed episode usually earns nothing. The span is never small
    against the margin, or a pilot of equal scores would let anything pass.
    """
    anchors = [*pilot, 0.0, min_score or 0.0]
    low, high = min(anchors), max(anchors)
    span = max(high - low, MARGINS_IN_SPAN * margin) or 1.0
    return (
        known[0] if math.isfinite(known[0]) else low - span,
        known[1] if math.isfinite(known[1]) else high + span,
    )


def widened(assumed: Range, scores: Sequence[float]) -> Range:
    """Each end that a score has passed moves beyond it, by a quarter of the new span."""
    low, high = min([assumed[0], *scores]), max([assumed[1], *scores])
    room = (high - low) / 4
    return low - room * (low < assumed[0]), high + room * (high > assumed[1])
