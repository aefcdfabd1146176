"""What tells one of the user's environments from another of the same name."""

from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from evalsvc.envs.small_tasks import SMALL_TASKS
from evalsvc.envs.tabular import PROBLEMS
from evalsvc.envs.whole_game import Env, layers
from evalsvc.spec.protocol import EnvIdentity
from evalsvc.system.content_hash import content_hash
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import Code, code_name, load_code, running

Parts = tuple[tuple[str, ...], str | None]
"""The classes of an environment and its wrappers by name, and the id that it was made from."""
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
    **{f"evalsvc/{name}-v0": (name, {}) for name in SMALL_TASKS},
}
"""The class and the arguments of each, because anyone can register an id again."""


def is_stock(spec: EnvSpec) -> bool:
    module, _, name = str(spec.entry_point).partition(":")
    ours = module.startswith(("gymnasium.envs.", "evalsvc.envs.")) and not spec.additional_wrappers
    return ours and STOCK_GAMES.get(spec.id) == (name, spec.kwargs)


def parts_of(env: Env) -> Parts:
    """An id in a factory's code leads to classes and arguments that only the result shows."""
    spec = env.unwrapped.spec
    return tuple(code_name(type(layer)) for layer in layers(env)), spec.id if spec else None


def identify(source: EnvSpec | Code, parts: Parts) -> EnvIdentity:
    """For a process that does not make the environment, which may count calls or fill caches."""
    maker, *made = code_of(source, parts)
    code = content_hash([content_hash(maker), [*map(content_hash, made)]])
    return EnvIdentity(arguments=content_hash(maker, code=False)[:16], code=code[:16])


def code_of(source: EnvSpec | Code, parts: Parts) -> list[object]:
    """Its maker first."""
    (classes, env_id), made = parts, list[object]()
    for name in classes:
        with suppress(BadInput):  # A class inside a function counts through that function.
            made.append(load_code(name))
    with running("The environment's entry point"):
        maker = _maker(source) if isinstance(source, EnvSpec) else load_code(source)
        if (spec := gym.registry.get(env_id or "")) and spec.entry_point:
            made.append(_maker(spec))
    return [maker, *made]


def _maker(spec: EnvSpec) -> Any:
    entry: Any = spec.entry_point
    return partial(load_env_creator(entry) if isinstance(entry, str) else entry, **spec.kwargs)
