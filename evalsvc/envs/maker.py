"""Makes the user's environment in any process, whatever that process has imported."""

import os
import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec

from evalsvc.envs.copies import Copier
from evalsvc.envs.data_files import BY_ENVS, watch_data_files
from evalsvc.envs.open_env import Env, open_env
from evalsvc.envs.registry import env_spec, import_env_module, modules_of
from evalsvc.envs.watched import making
from evalsvc.spec.protocol import Protocol
from evalsvc.system.child_process import pickled
from evalsvc.system.errors import BadInput
from evalsvc.system.module_state import ModuleValues, values_known_to_have_changed
from evalsvc.system.user_code import Code, running

MAKERS_KEPT = 4


class EnvMaker:
    """Sent to a process twice, it is one object there. So a slow constructor is paid once."""

    def __init__(
        self, source: EnvSpec | Code, kwargs: Mapping[str, Any], values: ModuleValues
    ) -> None:
        self.values = values
        self._source, self._kwargs, self._token = source, kwargs, os.urandom(8)
        self._modules = modules_of(source.id) if isinstance(source, EnvSpec) else ()
        self._copier = Copier(partial(open_env, source, kwargs))

    def __call__(self, *, render: bool = False) -> Env:
        watch_data_files()
        for value in self._kwargs.values():
            if isinstance(value, str):  # A compiled library may open it unseen.
                BY_ENVS.note(value)
        return open_env(self._source, self._kwargs, render=True) if render else self._copier()

    @property
    def code(self) -> Code:
        """The factory, or the id's entry point."""
        source = self._source
        return source.entry_point or "" if isinstance(source, EnvSpec) else source

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (
            self._token,
            self._modules,
            self.values,
            pickled((self._source, self._kwargs)),
        )


def env_maker(protocol: Protocol, env_factory: Code | None) -> EnvMaker | None:
    """None for a stock game."""
    if isinstance(env_factory, EnvMaker):
        return env_factory
    if protocol.env_factory is None:
        own = protocol.env_identity is not None
        return _maker_again(env_spec(protocol.env_id), protocol) if own else None
    if env_factory is None:
        raise BadInput(
            "This run was played in an environment of your own, and a file may not name code. "
            f"If you trust it, add --env-factory {protocol.env_factory}."
        )
    return _maker_again(env_factory, protocol)


def _maker_again(source: EnvSpec | Code, protocol: Protocol) -> EnvMaker:
    values = ModuleValues() if isinstance(source, str) else values_known_to_have_changed()
    return EnvMaker(source, protocol.env_kwargs, values)


_arrived: dict[bytes, EnvMaker] = {}


def _arrive(
    token: bytes, modules: tuple[str, ...], values: ModuleValues, recipe: bytes
) -> EnvMaker:
    if token not in _arrived:
        for module in modules:
            import_env_module(module)
        values.install(partial(_make_once, recipe))
        _arrived[token] = _loaded(recipe, values)
        _arrived[token]._token = token
        for old in list(_arrived)[:-MAKERS_KEPT]:
            del _arrived[old]
    return _arrived[token]


def _loaded(recipe: bytes, values: ModuleValues) -> EnvMaker:
    with running("Loading the environment's code"):
        source, kwargs = pickle.loads(recipe)
    return EnvMaker(source, kwargs, values)


def _make_once(recipe: bytes) -> None:
    with making(), running("The environment"), _loaded(recipe, ModuleValues())() as env:
        env.reset(seed=0)
