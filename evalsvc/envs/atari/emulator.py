"""The emulator, started for a seed exactly as a seeded Gymnasium reset starts it."""

from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np
from ale_py import Action, ALEInterface, roms

from evalsvc.spec.atari import AtariRules
from evalsvc.spec.reference_scores import REFERENCE_SCORES

# These two draw random numbers while they reset.
QUICK_START_GAMES = frozenset(REFERENCE_SCORES) - {"berzerk", "double_dunk"}
"""Games for which the tests prove that restoring a snapshot equals loading the ROM again."""
FRAMES_PER_DRAW = 4096


def load_rom(ale: ALEInterface, game: str) -> ALEInterface:
    ale.loadROM(str(roms.get_rom_path(game)))
    return ale


def noop_count(seed: int, noop_max: int) -> int:
    """How many no-op frames open the episode for `seed`."""
    noop_seed = np.random.SeedSequence(seed).generate_state(2)[0]
    return int(np.random.default_rng(noop_seed).integers(1, noop_max + 1)) if noop_max else 0


class Emulator:
    """Loading a ROM takes 0.1 s, so a quick start restores a snapshot instead.

    The snapshot cannot carry a new seed, so the sticky actions are then drawn here, from the
    stream that ALE would have used.
    """

    def __init__(self, rules: AtariRules, *, quick: bool) -> None:
        self._rules = rules
        self._quick = quick and rules.game in QUICK_START_GAMES
        self.ale = ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0 if self._quick else rules.sticky_prob)
        ale.setInt("max_num_frames_per_episode", rules.max_frames)
        self._loaded = load_rom(ale, rules.game).cloneState()
        full = rules.full_action_space
        self.actions = ale.getLegalActionSet() if full else ale.getMinimalActionSet()
        self._accepts: Iterator[bool] = repeat(True)
        self._held = Action.NOOP

    def start(self, seed: int) -> None:
        """Begin the episode for `seed`, with its no-op frames played."""
        ale_seed = np.random.SeedSequence(seed).generate_state(2)[1]
        self._power_on(ale_seed)
        for _ in range(noop_count(seed, self._rules.noop_max)):
            self.frame(self.actions[0])
            if self.ale.game_over():
                self._power_on(ale_seed)

    def frame(self, action: Action) -> int:
        """Emulate one frame, and give its reward."""
        if next(self._accepts):
            self._held = action
        return self.ale.act(self._held)

    def _power_on(self, ale_seed: np.uint32) -> None:
        if self._quick:
            self.ale.restoreState(self._loaded)
            if self._rules.sticky_prob:
                draws = _accepted_frames(ale_seed, self._rules.sticky_prob)
                self._accepts = chain.from_iterable(draws)
        else:
            self.ale.setInt("random_seed", int(ale_seed.astype(np.int32)))
            load_rom(self.ale, self._rules.game)
        self._held = Action.NOOP
        self.ale.reset_game()


def _accepted_frames(ale_seed: np.uint32, sticky_prob: float) -> Iterator[list[bool]]:
    # ALE keeps the probability as a float, and draws for both players on every frame.
    threshold = float(np.float32(sticky_prob)) * 2**32
    generator = np.random.RandomState(ale_seed)
    while True:
        draws = generator.randint(0, 2**32, size=2 * FRAMES_PER_DRAW, dtype=np.uint32)
        yield (draws[::2] >= threshold).tolist()
