"""Describes an environment's observations and actions."""

import math
from collections.abc import Sequence
from functools import cache

import gymnasium as gym

from evalsvc.envs.atari.actions import action_set
from evalsvc.envs.identity import is_stock, open_identified
from evalsvc.envs.open_env import Env, observation_of, open_env, step_limit
from evalsvc.envs.protocols import FRAME_SKIP, resolve_protocol
from evalsvc.envs.registry import current_env_id, env_spec
from evalsvc.spec.atari import Pixels
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.spec.protocol import EnvIdentity, PlaySettings
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, running

__all__ = ["current_env_id", "describe_env"]

ACTION_NAMES = {
    "Acrobot": ("TORQUE -1", "TORQUE 0", "TORQUE +1"),
    "CartPole": ("LEFT", "RIGHT"),
    "CliffWalking": ("UP", "RIGHT", "DOWN", "LEFT"),
    "FrozenLake": ("LEFT", "DOWN", "RIGHT", "UP"),
    "LunarLander": ("NOOP", "LEFT ENGINE", "MAIN ENGINE", "RIGHT ENGINE"),
    "MountainCar": ("LEFT", "NOOP", "RIGHT"),
}


def describe_env(play: PlaySettings, pixels: Pixels, env_factory: Code | None = None) -> EnvInfo:
    if env_factory is not None:
        return _describe("The factory's environment", *open_identified(env_factory))
    protocol = resolve_protocol(PlaySettings(frame_skip=FRAME_SKIP).overridden_by(play), pixels)
    if protocol.atari is None:
        spec = env_spec(protocol.env_id)
        return (
            _describe_stock(spec.id)
            if is_stock(spec)
            else _describe(spec.id, *open_identified(spec))
        )
    actions = action_set(protocol.atari.game, protocol.atari.full_action_space)
    return EnvInfo(
        observation=Observation(shape=(pixels.stack, pixels.size, pixels.size), dtype="uint8"),
        action_names=tuple(action.name for action in actions),
        low=(),
        high=(),
        atari=True,
        step_limit=math.ceil(protocol.atari.max_frames / protocol.atari.frame_skip),
    )


@cache
def _describe_stock(env_id: str) -> EnvInfo:
    return _describe(env_id, open_env(env_id))


def _describe(name: str, env: Env, identity: EnvIdentity | None = None) -> EnvInfo:
    with running(name):
        actions, space = env.action_space, env.observation_space
        meanings: Sequence[str] = getattr(env.unwrapped, "get_action_meanings", tuple)()
        env.close()
    if not isinstance(actions, gym.spaces.Discrete):
        raise BadInput(
            f"{name} has actions {actions}, but a Q-network chooses among discrete ones. "
            "Use an environment with a Discrete action space."
        )
    names = tuple(meanings or ACTION_NAMES.get(name.rpartition("-v")[0], ()))
    box = space if isinstance(space, gym.spaces.Box) and len(space.shape) == 1 else None
    return EnvInfo(
        observation=observation_of(space),
        action_names=names if len(names) == actions.n else tuple(map(str, range(actions.n))),
        low=tuple(box.low.tolist()) if box is not None else (),
        high=tuple(box.high.tolist()) if box is not None else (),
        atari=False,
        step_limit=step_limit(env),
        identity=identity,
    )
