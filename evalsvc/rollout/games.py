"""The games that a worker keeps for one protocol, and whether they can be played side by side."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from evalsvc.envs.game import Game
from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.make import make_game
from evalsvc.spec.protocol import Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import (
    LastingGenerators,
    global_generators_state,
    seed_global_generators,
)
from evalsvc.system.user_code import Code

FEWEST_TRIAL_STEPS, MOST_TRIAL_STEPS, TRIAL_SECONDS = 4, 200, 0.01
MOST_GAMES, MOST_HEAVY_GAMES = 256, 16
HEAVY_RESET_SECONDS, HEAVY_STEP_SECONDS = 0.005, 0.0005
"""Such a game may hold much memory, and gains little from a wide batch, whose episodes end late."""


class GamePool:
    """A user's environments may share a simulator or the global random generators.

    Those are played one at a time, which gives each episode as it is when played alone.
    """

    def __init__(self, protocol: Protocol, env_factory: Code | None, past_limit: bool) -> None:
        self._make = partial(make_game, protocol, env_factory, past_limit=past_limit)
        self._own_env = self._untried = protocol.own_env
        self.idle: list[Game] = []
        self.most_at_once = MOST_GAMES
        self._lasting: LastingGenerators | None = None
        self._globals: object = None

    def load(self, count: int) -> None:
        self.idle += [self._make() for _ in range(count - len(self.idle))]

    def take(self) -> Game:
        game = self.idle.pop() if self.idle else self._make()
        if isinstance(game, GymGame):  # Side by side, any draw from them starts all again.
            game.seeds_globals = self.most_at_once == 1
        return game

    def give_back(self, game: Game) -> None:
        if self._own_env:  # It may hold a simulator's process, which only it can end.
            game.close()
        self.idle.append(game)

    def begin(self, seeds: Sequence[int]) -> None:
        """Before these seeds are played, while no other is."""
        if not self._own_env:
            return
        if self._lasting is None or (self._untried and len(seeds) > 1):
            self._untried = len(seeds) == 1
            most = self._trial(seeds[0], seeds[:2][-1])
            self.most_at_once = 1 if self._untried else most
            self._lasting = LastingGenerators()  # only now, so what is drawn once is alike for all
        self._globals = global_generators_state()

    def were_mixed(self) -> bool:
        """Whether the episodes in play have drawn from the same generators, and must restart."""
        if self._lasting is None:
            return False
        if self.most_at_once > 1 and self._globals != global_generators_state():
            self.most_at_once = 1
            return True
        return self._lasting.reseed_used()

    def _trial(self, seed: int, other_seed: int) -> int:
        first, second, most = self._make(), self._make(), 1
        assert isinstance(first, GymGame) and isinstance(second, GymGame)
        with suppress(BadInput):  # if it is no clash between the two, it will come again
            most = _most_at_once(first, seed, second, other_seed)
        for game in (second, first):
            with suppress(BadInput):
                game.close()
        return most


def _most_at_once(game: GymGame, seed: int, other: GymGame, other_seed: int) -> int:
    """Plays some steps alone, and then the same steps while the other game is played."""
    steps = game.random_play(seed)
    alone, started = [next(steps)], time.perf_counter()
    for step in islice(steps, MOST_TRIAL_STEPS):
        alone.append(step)
        if len(alone) > FEWEST_TRIAL_STEPS and time.perf_counter() - started > TRIAL_SECONDS:
            break
    heavy = time.perf_counter() - started > HEAVY_STEP_SECONDS * len(alone)
    seed_global_generators(seed)
    unused, other.seeds_globals = global_generators_state(), False
    steps, others = game.random_play(seed), other.random_play(other_seed)
    beside, started = [next(steps)], time.perf_counter()
    next(others)
    heavy |= time.perf_counter() - started > HEAVY_RESET_SECONDS
    if game.env.unwrapped is other.env.unwrapped:
        return 1
    for step in islice(steps, len(alone) - 1):
        beside.append(step)
        next(others, None)
    if alone != beside or unused != global_generators_state():
        return 1
    return MOST_HEAVY_GAMES if heavy else MOST_GAMES
