"""From a checkpoint and options to an agent and the protocol that it will play under."""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from evalsvc.agents.function import load_as_agent
from evalsvc.checkpoints.functions import admitted, function_named
from evalsvc.checkpoints.load import load_agent
from evalsvc.envs.catalog import describe_env, import_watched
from evalsvc.envs.protocols import named_protocol, protocol_on
from evalsvc.envs.watched import run_watched
from evalsvc.evaluation.prepared import Source
from evalsvc.live.agent import read_saved_model
from evalsvc.live.model import SavedModel
from evalsvc.rollout.pool import Pool
from evalsvc.spec.agent import Agent, UserFunction
from evalsvc.spec.atari import Pixels
from evalsvc.spec.env_kwargs import check_plain
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.spec.results.run import Run
from evalsvc.system.errors import BadInput
from evalsvc.system.module_state import changed_values
from evalsvc.system.user_code import code_name


class Describer:
    """Describes each environment once. The user's own is made in `pool`, or in a new process."""

    def __init__(self, options: EvaluateOptions, pool: Pool | None = None) -> None:
        self._options, self._known = options, dict[str, EnvInfo]()
        self.run = partial(pool.run if pool else run_watched, step_timeout=options.step_timeout)
        if module := options.env_module:
            import_watched(module, self.run)

    def __call__(self, play: PlaySettings, pixels: Pixels) -> EnvInfo:
        options = self._options
        check_plain(play.env_kwargs or {}, "The checkpoint or its spec", options.env_kwargs)
        key = play.model_dump_json(include={"env", "env_kwargs"})
        if key not in self._known or self._known[key].atari:
            self._known[key] = describe_env(play, pixels, options.env_factory, self.run)
        return self._known[key]


def admit_env_of(run: Run, options: EvaluateOptions) -> None:
    """A stored run is data: only the options can vouch for its arguments or import its module."""
    check_plain(run.protocol.env_kwargs, f"Run {run.run_id}", options.env_kwargs)
    if options.env_module:
        import_watched(options.env_module)


def find_changed_values(run: Run, options: EvaluateOptions, pool: Pool) -> None:
    """A replay sends only the module values that describing the environment has found changed."""
    protocol, factory = run.protocol, options.env_factory
    if callable(factory) if protocol.env_factory else protocol.own_env:
        play = PlaySettings(env=protocol.env_id, env_kwargs=protocol.env_kwargs)
        with suppress(BadInput):  # The replay will say so.
            Describer(options, pool)(play, Pixels())


def read_agent(
    source: Source, options: EvaluateOptions, describe: Describer | None = None
) -> Agent:
    if isinstance(source, Agent):
        return source
    named = play_settings(PlaySettings(), options)
    options = options.model_copy(update={"env": named.env, "env_kwargs": named.env_kwargs or {}})
    describe = describe or Describer(options)
    if isinstance(source, SavedModel):
        return read_saved_model(source, options, describe)
    source = Path(source) if isinstance(source, str) else admitted(source) or source
    code = function_named(source) if isinstance(source, Path) else None
    if isinstance(code, str) and code.partition(":")[0] not in sys.modules:
        describe.run(partial(load_as_agent, code))
    agent = load_agent(source, options, describe)
    if callable(code) and isinstance(agent.body, UserFunction):
        values = changed_values([code], describe.run, run_watched)
        return replace(agent, body=replace(agent.body, set_up=values.install))
    return agent


def play_settings(own: PlaySettings, options: EvaluateOptions) -> PlaySettings:
    """The checkpoint's own rules, under those of `--protocol`, under single flags."""
    flags = PlaySettings(**options.model_dump(include=set(PlaySettings.model_fields)))
    return own.overridden_by(_named(options)).overridden_by(flags)


def protocol_and_env(
    agent: Agent, options: EvaluateOptions, describe: Describer | None = None
) -> tuple[Protocol, EnvInfo]:
    play, factory = play_settings(agent.play, options), options.env_factory
    env = (describe or Describer(options))(play, agent.pixels)
    if agent.play.simulations is None:  # every planner's reader states them
        if play.simulations:
            raise BadInput(
                f"--simulations is for an agent that plans, and {agent.checkpoint.path} does not. "
                "Leave it out."
            )
        play = play.model_copy(update={"simulations": None})
    protocol = protocol_on(env, play, agent.pixels, code_name(factory) if factory else None)
    names = env.action_names
    if len(names) != agent.actions:
        raise BadInput(
            f"{agent.checkpoint.path} has {agent.actions} actions, but under this protocol "
            f"{protocol.env_id} has {len(names)}. Check the protocol's env and full_action_space."
        )
    return protocol, env


def _named(options: EvaluateOptions) -> PlaySettings:
    return named_protocol(options.protocol) if options.protocol else PlaySettings()
