"""Plays a few episodes under each plausible reading of a file, and ranks the readings."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from evalsvc.analysis.readings import bellman_error, best_support, rank
from evalsvc.checkpoints.candidates import Make, Settings, open_keys, structures, variations
from evalsvc.evaluation.play import episodes
from evalsvc.evaluation.prepare import prepare
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Progress
from evalsvc.spec.agent import Agent, TrainingFacts
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.episode import Episode
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.results.inspection import TriedReading
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

EPISODES, ATARI_EPISODES = 8, 3
MAX_STEPS = 1000
_TOGETHER = ("activation", "scaling", "order")
"""One wrong choice among these hides the others, so every combination is played."""
_AFTERWARDS = ("pixels", "centring", "cell_activation", "previous_reward")
"""These change little, so they are tried only on the best reading."""


def try_readings(
    make: Make,
    env: EnvInfo,
    stated: set[str] | None,
    options: EvaluateOptions,
    progress: Callable[[Progress], None] | None,
) -> list[TriedReading]:
    """Best first. `stated` holds the keys not to vary; None, where the file leaves none open."""

    def others(agent: Agent) -> dict[str, list[str]]:
        return {} if stated is None else open_keys(agent, env, stated)

    few = {"episodes": ATARI_EPISODES if env.atari else EPISODES, "max_steps": MAX_STEPS}
    few = {key: value for key, value in few.items() if key not in options.model_fields_set}
    with tempfile.TemporaryDirectory() as folder, no_warnings():
        options = options.model_copy(update=few)
        store = Store(Path(folder, "scratch.duckdb"))
        with open_pool(options, progress) as pool:

            def episodes_of(agent: Agent) -> list[Episode]:
                return list(episodes(prepare(agent, options, store, pool), options.seeds))

            play = partial(_play, episodes_of, env, make)
            tried = [
                reading
                for base, agent in structures(make)
                for change in variations(others(agent), _TOGETHER)
                if (reading := play(base | change, len(change)))
            ]
            for key in _AFTERWARDS:
                best = rank(tried)[0]
                changes = variations(others(make(best.settings)), (key,))[1:]
                more = (play(best.settings | change, best.departures + 1) for change in changes)
                tried += filter(None, more)
    return rank(tried)


def _play(
    episodes_of: Callable[[Agent], list[Episode]],
    env: EnvInfo,
    make: Make,
    settings: Settings,
    departures: int,
) -> TriedReading | None:
    try:
        agent = make(settings)
        episodes = episodes_of(agent)
    except BadInput:
        if not departures:
            raise
        return None  # a wrong reading can overflow
    usual = TrainingFacts(reward_clip=env.atari, life_loss_terminal=env.atari)
    facts = usual.model_copy(update=agent.training.model_dump(exclude_none=True))
    if "v_min" in settings:  # a stand-in, since the spec gave none
        played = (settings["v_min"], settings["v_max"])
        error, (low, high) = best_support(episodes, facts, played)
        settings = settings | {"v_min": low, "v_max": high}
    else:
        error = bellman_error(episodes, facts)
    scores = tuple(episode.score for episode in episodes)
    return TriedReading(
        settings=settings, departures=departures, scores=scores, bellman_error=error
    )


@contextmanager
def no_warnings() -> Iterator[None]:
    """Each reading would repeat those of the first."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
