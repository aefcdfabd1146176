"""What training finds out about an environment that no preset knows."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from evalsvc.envs.catalog import describe_env
from evalsvc.envs.watched import run_watched
from evalsvc.rollout.games import GamePool
from evalsvc.spec.atari import Pixels
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.system.errors import BadInput

SAMPLED_STEPS, MOST_DIVISORS = 500, 4096

_described: ContextVar[dict[str, EnvInfo]] = ContextVar("described")
_presets: dict[str, dict[str, Any]] = {}


def describe(play: PlaySettings, step_timeout: float) -> EnvInfo:
    known, key = _described.get({}), play.model_dump_json()
    if key not in known:
        run = partial(run_watched, step_timeout=step_timeout)
        known[key] = describe_env(play, Pixels(), run=run)
    return known[key]


@contextmanager
def describing_once() -> Iterator[None]:
    """For a study, which plans many cells of one environment."""
    token = _described.set({})
    try:
        yield
    finally:
        _described.reset(token)


def own_preset(protocol: Protocol, info: EnvInfo, step_timeout: float) -> dict[str, Any]:
    """From a little random play. It is kept by the env's identity, for a study's cells."""
    if (key := protocol.digest()) not in _presets:
        _presets[key] = {"observation_divisor": _divisor(info)}
        if run_watched(partial(_shares_state, protocol, info), step_timeout):
            _presets[key]["games"] = 1
    return _presets[key]


def check_games(games: int, preset: dict[str, Any]) -> None:
    if games > preset.get("games", games):
        raise BadInput(
            "Two of these environments share a simulator or the global random generators, so they "
            "cannot play side by side. Use --set games=1."
        )


def _shares_state(protocol: Protocol, info: EnvInfo) -> bool:
    games = GamePool(protocol, info.maker, past_limit=False)
    games.begin([0, 1])
    return games.most_at_once == 1


def _divisor(info: EnvInfo) -> tuple[float, ...]:
    """The power of two that brings each entry to within 1. None is made larger."""
    observation = info.observation
    if observation.one_hot or not info.largest_entries:
        return (1.0,)
    largest = np.nan_to_num(info.largest_entries(SAMPLED_STEPS).astype(float), posinf=1)
    if observation.parts:
        largest = np.concatenate(
            [
                np.ones(part.width) if part.choices or part.is_image else largest[part.columns]
                for part in observation.parts
            ]
        )
    if largest.ndim != 1 or len(largest) > MOST_DIVISORS:
        largest = largest.max().reshape(1)
    return tuple((2 ** np.ceil(np.log2(largest.clip(min=1)))).tolist())
