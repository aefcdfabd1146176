"""The games that a worker keeps for one protocol, and whether they can be played side by side."""

from contextlib import suppress
from functools import partial
from itertools import islice

from evalsvc.envs.game import Game
from evalsvc.envs.global_random import LastingGenerators, global_generators_were_used
from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.make import make_game
from evalsvc.spec.protocol import Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code

TRIAL_STEPS = 8


class GamePool:
    """A user's environments may share a simulator or the global random generators.

    Those are played one at a time, which gives each episode as it is when played alone.
    """

    def __init__(self, protocol: Protocol, env_factory: Code | None, past_limit: bool) -> None:
        self._make = partial(make_game, protocol, env_factory, past_limit=past_limit)
        self._own_env = self._untried = protocol.own_env
        self.idle: list[Game] = []
        self.one_at_a_time = False
        self._lasting: LastingGenerators | None = None

    def load(self, count: int) -> None:
        self.idle += [self._make() for _ in range(count - len(self.idle))]

    def take(self) -> Game:
        return self.idle.pop() if self.idle else self._make()

    def try_side_by_side(self, seed: int) -> None:
        """Once: play a few steps alone, then the same steps while another game is played."""
        if not self._untried:
            return
        self._untried, self.one_at_a_time = False, True
        global_generators_were_used()  # by whatever this worker played before
        first, second = self._make(), self._make()
        assert isinstance(first, GymGame) and isinstance(second, GymGame)
        with suppress(BadInput):  # if it is no clash between the two, it will come again
            alone = list(islice(first.random_play(seed), TRIAL_STEPS))
            both = zip(first.random_play(seed), second.random_play(seed), strict=False)
            beside = [seen for seen, _ in islice(both, TRIAL_STEPS)]
            self.one_at_a_time = alone != beside or global_generators_were_used()
        for game in (second, first):
            with suppress(Exception):
                game.close()
        self._lasting = LastingGenerators()  # only now, so that what is drawn once is alike for all

    def were_mixed(self) -> bool:
        """Whether the episodes in play have drawn from the same generators, and must restart."""
        if self._own_env and not self.one_at_a_time and global_generators_were_used():
            self.one_at_a_time = True
            return True
        return self._lasting is not None and self._lasting.reseed_used()
