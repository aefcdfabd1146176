"""What a score test must know of a game before it starts: its range and its variety."""

from collections.abc import Sequence

from evalsvc.spec.protocol import Protocol
from evalsvc.spec.reference_scores import REFERENCE_SCORES

Range = tuple[float, float]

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
LUNAR_LANDER: Range = (-900, 350)
BY_THE_RULES = "the game's rules"
"""The source of a range that no score can leave."""
MARGINS_IN_SPAN = 4
PILOT_EPISODES = 10


def known_range(protocol: Protocol) -> Range | None:
    """The lowest and highest score of a game whose rules we know."""
    if protocol.env_factory:
        return None
    if protocol.atari:
        return ATARI_RANGES.get(protocol.atari.game)
    steps = protocol.max_steps
    ranges: dict[str, Range] = {
        "Acrobot": (-steps, 0),
        "Blackjack": (-1, 1.5),
        "CartPole": (0, steps),
        "FrozenLake": (0, 1),
        "FrozenLake8x8": (0, 1),
        "LunarLander": LUNAR_LANDER,
        "MountainCar": (-steps, 0),
        "Taxi": (-10 * steps, 20),
    }
    return ranges.get(protocol.env_id.rpartition("-v")[0])


def estimated_range(
    protocol: Protocol, pilot: Sequence[float], min_score: float | None, margin: float
) -> Range:
    """A range three times as wide as the pilot's scores, zero and the minimum score need.

    Zero is included because a collapsed episode usually earns nothing. The span is never small
    against the margin, or a pilot of equal scores would let anything pass.
    """
    anchors = [*pilot, 0.0, min_score or 0.0]
    low, high = min(anchors), max(anchors)
    span = max(high - low, MARGINS_IN_SPAN * margin) or 1.0
    only_gains = protocol.atari and protocol.atari.game in ATARI_WITHOUT_PENALTIES and low == 0
    return 0.0 if only_gains else low - span, high + span
