"""Describes an environment's observations and actions."""

import inspect
import math
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import chain, count, islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from evalsvc.envs.atari.actions import action_set
from evalsvc.envs.gym_game import GymGame
from evalsvc.envs.identity import Parts, code_of, identify, is_stock, parts_of
from evalsvc.envs.maker import EnvMaker
from evalsvc.envs.open_env import Env, open_env, step_limit
from evalsvc.envs.protocols import FRAME_SKIP, resolve_protocol
from evalsvc.envs.registry import current_env_id, env_spec, import_env_module
from evalsvc.envs.spaces import dtypes_of, observation_of
from evalsvc.envs.watched import Run, making, run_watched
from evalsvc.spec.atari import Pixels
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.spec.protocol import PlaySettings
from evalsvc.system.errors import BadInput
from evalsvc.system.module_state import ModuleValues, changed_values
from evalsvc.system.user_code import Code, running

__all__ = ["current_env_id", "describe_env", "import_watched"]

ACTION_NAMES = {
    "Acrobot": ("TORQUE -1", "TORQUE 0", "TORQUE +1"),
    "CartPole": ("LEFT", "RIGHT"),
    "CliffWalking": ("UP", "RIGHT", "DOWN", "LEFT"),
    "FrozenLake": ("LEFT", "DOWN", "RIGHT", "UP"),
    "LunarLander": ("NOOP", "LEFT ENGINE", "MAIN ENGINE", "RIGHT ENGINE"),
    "MountainCar": ("LEFT", "NOOP", "RIGHT"),
}


def describe_env(
    play: PlaySettings, pixels: Pixels, env_factory: Code | None = None, run: Run = run_watched
) -> EnvInfo:
    """The user's own is made by `run`, in another process."""
    if env_factory is not None:
        return _describe_own("The factory's environment", env_factory, play.env_kwargs or {}, run)
    protocol = resolve_protocol(PlaySettings(frame_skip=FRAME_SKIP).overridden_by(play), pixels)
    if protocol.atari is None:
        spec, kwargs = env_spec(protocol.env_id), protocol.env_kwargs
        # With no map, FrozenLake draws one that no seed decides.
        if not is_stock(spec) or None in kwargs.values():
            return _describe_own(spec.id, spec, kwargs, run)
        return _describe(spec.id, open_env(spec, kwargs)) if kwargs else _describe_stock(spec.id)
    actions = action_set(protocol.atari.game, protocol.atari.full_action_space)
    return EnvInfo(
        observation=Observation(shape=(pixels.stack, pixels.size, pixels.size), dtype="uint8"),
        action_names=tuple(action.name for action in actions),
        low=(),
        high=(),
        atari=True,
        step_limit=math.ceil(protocol.atari.max_frames / protocol.atari.frame_skip),
    )


def import_watched(module: str, run: Run = run_watched) -> None:
    """First in another process, where a hang or a crash is an error."""
    if module not in sys.modules:
        run(partial(_import, module))
    import_env_module(module)


def _import(module: str) -> None:
    with making():
        import_env_module(module)


@cache
def _describe_stock(env_id: str) -> EnvInfo:
    return _describe(env_id, open_env(env_spec(env_id)))


def _describe_own(name: str, source: Any, kwargs: dict[str, Any], run: Run) -> EnvInfo:
    def values_for(parts: Parts) -> ModuleValues:
        if isinstance(source, str):  # A name stands for the file as it is.
            return ModuleValues()
        # A factory looks its id up in the worker's registry.
        looked_up = callable(source) and parts[1] in gym.registry
        spec = [("gymnasium", "registry", (parts[1],))] * looked_up
        return changed_values([*code_of(source, parts), kwargs], run, run_watched, spec)

    # A module that is not loaded yet must first be imported under watch.
    entry = source.entry_point if isinstance(source, EnvSpec) else source
    loaded = callable(entry) or str(entry).partition(":")[0] in sys.modules
    first = values_for(((), None)) if loaded else ModuleValues()
    maker = EnvMaker(source, kwargs, first)
    made: tuple[EnvInfo, Parts] = run(partial(_make_and_describe, name, maker))
    info, parts = made
    if (values := values_for(parts)).variables - first.variables:
        maker = EnvMaker(source, kwargs, values)
        info, parts = run(partial(_make_and_describe, name, maker))
    largest = partial(_sampled, run, maker)
    return replace(info, identity=identify(source, parts), maker=maker, largest_entries=largest)


def _make_and_describe(name: str, maker: EnvMaker) -> tuple[EnvInfo, Parts]:
    with making():
        env = maker()
    with making():
        return _describe(name, env), parts_of(env)


def _largest_entries(maker: EnvMaker, steps: int) -> NDArray[Any]:
    with closing(GymGame(maker, steps, users_own=True)) as game:
        played = islice(chain.from_iterable(map(game.random_play, count())), steps)
        return np.asarray(reduce(np.fmax, (np.abs(game.observation) for _ in played)))


def _sampled(run: Run, maker: EnvMaker, steps: int) -> Any:
    return run(partial(_largest_entries, maker, steps))


def _describe(name: str, env: Env) -> EnvInfo:
    with running(name):
        actions, space = env.action_space, env.observation_space
        meanings: Sequence[str] = getattr(env.unwrapped, "get_action_meanings", tuple)()
        env.close()
    if not isinstance(actions, gym.spaces.Discrete):
        advice = "Use an environment with a Discrete action space."
        if "continuous" in inspect.signature(type(env.unwrapped)).parameters:
            advice = "Add --env-kwarg continuous=false."
        raise BadInput(f"{name} has actions {actions}, but evalsvc plays discrete ones. {advice}")
    names = tuple(meanings or ACTION_NAMES.get(name.rpartition("-v")[0], ()))
    box = space if isinstance(space, gym.spaces.Box) and len(space.shape) == 1 else None
    return EnvInfo(
        observation=observation_of(space),
        action_names=names if len(names) == actions.n else tuple(map(str, range(actions.n))),
        low=tuple(box.low.tolist()) if box is not None else (),
        high=tuple(box.high.tolist()) if box is not None else (),
        atari=False,
        dtypes=dtypes_of(space),
        step_limit=step_limit(env),
        first_action=int(actions.start),
    )
