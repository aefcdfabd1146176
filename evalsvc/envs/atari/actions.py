"""Each game's actions. ALE tells them only once it has loaded the ROM, which takes 0.1 s."""

from functools import cache

from ale_py import Action, ALEInterface

from evalsvc.envs.atari.emulator import load_rom
from evalsvc.spec.reference_scores import REFERENCE_SCORES

_GAMES_BY_ACTIONS = {
    (0, 2, 5): "freeway",
    (0, 3, 4): "skiing",
    (0, 1, 11, 12): "atlantis",
    (0, 1, 3, 4): "breakout",
    (0, 2, 3, 4, 5): "surround",
    (0, 1, 2, 5, 10, 13): "bowling up_n_down",
    (0, 1, 3, 4, 11, 12): "demon_attack name_this_game pong space_invaders",
    (0, 1, 2, 3, 4, 5): "qbert",
    (0, 1, 2, 3, 4, 11, 12): "assault",
    (0, 1, 2, 3, 4, 10, 11, 12): "gopher",
    (0, 1, 3, 4, 5, 11, 12, 13): "phoenix",
    (0, 2, 3, 4, 5, 10, 11, 12): "tutankham",
    (0, 2, 3, 4, 5, 6, 7, 8, 9): "asterix crazy_climber ms_pacman",
    (0, 1, 2, 3, 4, 6, 7, 11, 12): "beam_rider",
    (0, 1, 3, 4, 5, 8, 9, 11, 12): "enduro",
    (0, 1, 2, 3, 4, 5, 10, 11, 12): "video_pinball",
    (0, 1, 2, 3, 4, 5, 10, 11, 12, 13): "amidar time_pilot wizard_of_wor",
    (0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12, 13, 14, 15): "asteroids",
    (0, 2, 3, 4, 5, 8, 9, 11, 12, 13, 14, 15, 16, 17): "kung_fu_master",
}
"""The rest of the 57 standard games use all 18."""


@cache
def action_set(game: str, full: bool) -> tuple[Action, ...]:
    if full or game not in REFERENCE_SCORES:
        ale = load_rom(ALEInterface(), game)
        return tuple(ale.getLegalActionSet() if full else ale.getMinimalActionSet())
    for numbers, games in _GAMES_BY_ACTIONS.items():
        if game in games.split():
            return tuple(map(Action, numbers))
    return tuple(map(Action, range(18)))
