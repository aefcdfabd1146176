"""Looks env ids up in Gymnasium's registry, and explains those that are not there."""

import difflib
import re
from functools import cache

import ale_py
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from evalsvc.envs import small_tasks, tabular
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import load_module

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
tabular.register()
small_tasks.register()
_registered_by: dict[str, str] = {}


def import_env_module(module: str) -> None:
    """The MODULE of `MODULE:ID`, which registers ids as it is imported."""
    before = dict(gym.registry)
    load_module(module)
    _registered_by.update(
        {name: module for name, spec in gym.registry.items() if before.get(name) is not spec}
    )


def modules_of(env_id: str) -> tuple[str, ...]:
    """What another process must import to make it."""
    return (_registered_by[env_id],) if env_id in _registered_by else ()


def without_ram(env_id: str) -> str | None:
    """For a retired id that meant an Atari game with `obs_type="ram"`, the game's own id."""
    game = re.sub(r"-ram(?=-v\d|NoFrameskip-|Deterministic-)", "", env_id)
    spec = None if env_id in gym.registry else gym.registry.get(game)
    return game if spec and is_atari(spec) else None


def env_spec(env_id: str) -> EnvSpec:
    if spec := gym.registry.get(env_id):
        return spec
    by_lower_case = {name.lower(): name for name in gym.registry}
    if name := by_lower_case.get(env_id.lower()):
        return gym.registry[name]
    if (successor := current_env_id(env_id)) != env_id:
        difference = "its rules may differ from those of the training run"
        if "Deterministic" in env_id:
            skip = 3 if env_id.startswith("SpaceInvaders") else 4
            difference = f"it has the same sticky actions, and frame_skip = {skip} is the same skip"
        raise BadInput(
            f"{env_id} is retired or has no version. Use --env {successor}; {difference}."
        )
    near = difflib.get_close_matches(env_id.lower(), by_lower_case, n=3)
    hint = f"Did you mean {' or '.join(by_lower_case[name] for name in near)}? " if near else ""
    raise BadInput(
        f"Gymnasium has no environment {env_id!r}. {hint}"
        f"If a module of yours registers it, use --env MODULE:{env_id}; if a function makes it, "
        "--env-factory MODULE:FACTORY."
    )


@cache
def current_env_id(env_id: str) -> str:
    """The id that replaces a retired or unversioned one; any other id as it came."""
    if env_id in gym.registry:
        return env_id
    # The version sets the sticky actions, and only the NoFrameskip ids have kept both versions.
    if (same_rules := env_id.replace("Deterministic-", "NoFrameskip-")) in gym.registry:
        return same_rules
    name = (env_id.rpartition("-v")[0] or env_id).replace("Deterministic", "NoFrameskip")
    for wanted in (f"ale/{name}".lower(), name.lower()):
        found = [s for s in gym.registry.values() if s.id.rpartition("-v")[0].lower() == wanted]
        if found:
            return max(found, key=lambda spec: spec.version or 0).id
    return env_id


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"
