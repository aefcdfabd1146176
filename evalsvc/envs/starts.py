"""Where nothing is random but the no-ops, seeds that draw as many of them play one episode."""

from evalsvc.envs.atari_emulator import QUICK_START_GAMES, noop_count
from evalsvc.spec.protocol import Protocol


def possible_starts(protocol: Protocol) -> int | None:
    """How many equally likely episodes there are; None unless the no-ops alone decide them."""
    rules = protocol.atari
    if rules is None or rules.sticky_prob or protocol.epsilon or protocol.noisy:
        return None
    # These are the games that draw no random number of their own.
    return max(rules.noop_max, 1) if rules.game in QUICK_START_GAMES else None


def start_of(protocol: Protocol, seed: int) -> int:
    """Seeds with one start give the same episode."""
    starts = possible_starts(protocol)
    return seed if starts is None else noop_count(seed, starts)
