"""From a checkpoint and options to an agent and the protocol that it will play under."""

from functools import partial
from pathlib import Path

from evalsvc.checkpoints.load import load_agent
from evalsvc.envs.catalog import describe_env
from evalsvc.envs.protocols import named_protocol, resolve_protocol
from evalsvc.evaluation.prepared import Source
from evalsvc.spec.agent import Agent
from evalsvc.spec.base import MAX_STEPS
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import EvaluateOptions
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.user_code import code_name


def read_agent(source: Source, options: EvaluateOptions) -> Agent:
    if isinstance(source, Agent):
        return source
    if options.env is None and (env := _named(options).env):
        options = options.model_copy(update={"env": env})
    describe = partial(describe_env, env_factory=options.env_factory)
    return load_agent(Path(source) if isinstance(source, str) else source, options, describe)


def play_settings(own: PlaySettings, options: EvaluateOptions) -> PlaySettings:
    """The checkpoint's own rules, under those of `--protocol`, under single flags."""
    flags = PlaySettings(**options.model_dump(include=set(PlaySettings.model_fields)))
    return own.overridden_by(_named(options)).overridden_by(flags)


def protocol_and_env(agent: Agent, options: EvaluateOptions) -> tuple[Protocol, EnvInfo]:
    play, factory = play_settings(agent.play, options), options.env_factory
    env = describe_env(play, agent.pixels, factory)
    caps = [cap for cap in (play.max_steps, env.step_limit) if cap]
    play = play.model_copy(update={"max_steps": min([*caps, MAX_STEPS]) if caps else None})
    protocol = resolve_protocol(play, agent.pixels, code_name(factory) if factory else None)
    names = env.action_names
    if len(names) != agent.actions:
        raise BadInput(
            f"{agent.checkpoint.path} has {agent.actions} actions, but under this protocol "
            f"{protocol.env_id} has {len(names)}. Check the protocol's env and full_action_space."
        )
    return protocol.model_copy(update={"env_identity": env.identity}), env


def _named(options: EvaluateOptions) -> PlaySettings:
    return named_protocol(options.protocol) if options.protocol else PlaySettings()
