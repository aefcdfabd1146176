"""What tells one of the user's environments from another of the same name."""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from evalsvc.envs.open_env import open_env
from evalsvc.envs.registry import env_spec
from evalsvc.envs.tabular import PROBLEMS
from evalsvc.envs.whole_game import Env, layers
from evalsvc.spec.protocol import EnvIdentity, Protocol
from evalsvc.system.content_hash import content_hash
from evalsvc.system.user_code import Code, load_code, running

STOCK_GAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "Acrobot-v1": ("AcrobotEnv", {}),
    "Blackjack-v1": ("BlackjackEnv", {"sab": True, "natural": False}),
    "CartPole-v0": ("CartPoleEnv", {}),
    "CartPole-v1": ("CartPoleEnv", {}),
    "CliffWalking-v1": ("CliffWalkingEnv", {}),
    "CliffWalkingSlippery-v1": ("CliffWalkingEnv", {"is_slippery": True}),
    "FrozenLake-v1": ("FrozenLakeEnv", {"map_name": "4x4"}),
    "FrozenLake8x8-v1": ("FrozenLakeEnv", {"map_name": "8x8"}),
    "LunarLander-v3": ("LunarLander", {}),
    "MountainCar-v0": ("MountainCarEnv", {}),
    "Taxi-v4": ("TaxiEnv", {}),
    **{env_id: ("TabularEnv", {"problem_id": env_id}) for env_id in PROBLEMS},
}
"""The class and the arguments of each, because anyone can register an id again."""

_before_making: dict[str, str] = {}
_latest_parts: list[object] = []


def is_stock(spec: EnvSpec) -> bool:
    module, _, name = str(spec.entry_point).partition(":")
    ours = module.startswith(("gymnasium.envs.", "evalsvc.envs.")) and not spec.additional_wrappers
    return ours and STOCK_GAMES.get(spec.id) == (name, spec.kwargs)


def env_maker(protocol: Protocol, env_factory: Code | None) -> Code | None:
    """What another process needs to make the env, since it has not seen this one's registry."""
    if protocol.env_identity and not protocol.env_factory:
        return partial(gym.make, env_spec(protocol.env_id), disable_env_checker=True)
    return env_factory


def open_identified(source: EnvSpec | Code) -> tuple[Env, EnvIdentity]:
    """The environment of a registered id or of a factory, with its identity.

    Making one may count a call or fill a cache in the user's code. That is no change to the
    environment, so the code goes by the identity that it had before.
    """
    if isinstance(source, EnvSpec):
        with running(f"The entry point of {source.id}"):
            maker, make = _maker(source), partial(open_env, source.id)
    else:
        maker, make = load_code(source), partial(open_env, "", source)
    known = [maker, *_latest_parts]

    def hashes() -> list[str]:
        return [content_hash(maker, code=False), *map(content_hash, known)]

    before = [_before_making.get(digest, digest) for digest in hashes()]
    env = make()
    _before_making.update(zip(hashes(), before, strict=True))
    # An id in the factory's code leads to classes and arguments that only the result shows.
    _latest_parts[:] = map(type, layers(env))
    if env.unwrapped.spec and env.unwrapped.spec.entry_point:
        _latest_parts.append(_maker(env.unwrapped.spec))
    made = [_before_making.get(digest, digest) for digest in map(content_hash, _latest_parts)]
    return env, EnvIdentity(arguments=before[0][:16], code=content_hash([before[1], made])[:16])


def _maker(spec: EnvSpec) -> Any:
    entry: Any = spec.entry_point
    return partial(load_env_creator(entry) if isinstance(entry, str) else entry, **spec.kwargs)
