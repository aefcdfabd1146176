"""Where nothing is random but the no-ops, seeds that draw as many of them play one episode.

`deterministic` is what the policy declares.
"""

from evalsvc.envs.atari.emulator import QUICK_START_GAMES, noop_count
from evalsvc.spec.protocol import Protocol

DETERMINISTIC_ENVS = ("CliffWalking-v1",)


def possible_episodes(protocol: Protocol, deterministic: bool) -> int | None:
    """How many equally likely episodes there are, where that is known and they are few."""
    if not deterministic or protocol.own_env or protocol.env_kwargs:
        return None
    if (rules := protocol.atari) is None:
        return 1 if protocol.env_id in DETERMINISTIC_ENVS else None
    # These are the games that draw no random number of their own.
    only_noops = rules.game in QUICK_START_GAMES and not rules.sticky_prob
    return max(rules.noop_max, 1) if only_noops else None


def start_of(protocol: Protocol, deterministic: bool, seed: int) -> int:
    """Seeds with one start give the same episode."""
    starts = possible_episodes(protocol, deterministic)
    return seed if starts is None else noop_count(seed, starts)
