"""Named protocols, and how partial settings resolve into a whole one."""

import math
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from evalsvc.envs.registry import env_spec, is_atari, without_ram
from evalsvc.spec.atari import AtariRules, Pixels
from evalsvc.spec.base import MAX_STEPS
from evalsvc.spec.env_kwargs import check_plain
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.files import read_settings

FRAME_SKIP = 4
ATARI_KWARGS = {
    "repeat_action_probability": "sticky_prob",
    "full_action_space": "full_action_space",
    "max_num_frames_per_episode": "max_frames",
}
DEFAULT_MAX_STEPS = 27_000
"""For environments with no time limit of their own, so that every evaluation ends."""


def _atari(epsilon: float, sticky: float, noops: int, frames: int, serve: str) -> dict[str, object]:
    rules = {"sticky_prob": sticky, "noop_max": noops, "max_frames": frames, "serve": serve}
    return {"epsilon": epsilon, **rules}


NAMED = {
    "standard": {"epsilon": 0, "noop_max": 30, "max_frames": 108_000, "serve": "none"},
    "nature": _atari(0.05, 0, 30, 18_000, "none"),
    "rainbow": _atari(0.001, 0, 30, 108_000, "none"),
    "sticky": _atari(0.001, 0.25, 0, 108_000, "none"),
    "sb3": _atari(0.01, 0, 30, 108_000, "sb3"),
    "cleanrl": _atari(0.01, 0, 30, 108_000, "sb3"),
    "series": _atari(0, 0.25, 30, 108_000, "fire"),
}


def named_protocol(name: str | Path) -> PlaySettings:
    """The settings of a named protocol or of a TOML file."""
    if isinstance(name, str) and name.lower() in NAMED:
        return PlaySettings.model_validate(NAMED[name.lower()])
    if Path(name).suffix.lower() != ".toml" and not Path(name).exists():
        raise BadInput(f"There is no protocol {name}. Use {', '.join(NAMED)} or a FILE.toml.")
    settings = PlaySettings.checked(read_settings(Path(name)), str(name))
    check_plain(settings.env_kwargs or {}, str(name))  # A request can upload one.
    return settings


def resolve_protocol(
    play: PlaySettings, pixels: Pixels, env_factory: str | None = None
) -> Protocol:
    """Fill what `play` leaves open from the env id's own rules and the standard ones."""
    rules, limit, kwargs = None, None, dict[str, Any](play.env_kwargs or {})
    if env_factory:
        env_id = play.env or "custom"
    elif play.env is None:
        raise BadInput("No environment is named. Add --env ID, such as --env ALE/Pong-v5.")
    else:
        if game := without_ram(play.env):
            kwargs["obs_type"] = "ram"
        spec = env_spec(game or play.env)
        env_id, limit = spec.id, _time_limit(spec, kwargs)
        if is_atari(spec) and kwargs.get("obs_type") != "ram":
            refuse_atari_variant(spec)
            if play.frame_skip is None and isinstance(spec.kwargs["frameskip"], tuple):
                raise BadInput(_random_frame_skip(spec))
            standard = {
                "game": spec.kwargs["game"],
                "sticky_prob": spec.kwargs["repeat_action_probability"],
                "noop_max": 30,
                "frame_skip": FRAME_SKIP,
                "max_frames": spec.kwargs["max_num_frames_per_episode"],
                "full_action_space": spec.kwargs["full_action_space"],
                "serve": "none",
            }
            stated = play.model_dump(include=set(standard), exclude_none=True)
            rules = AtariRules.checked(standard | stated | _as_rules(kwargs), env_id)
            kwargs = {}
            limit = math.ceil(rules.max_frames / rules.frame_skip)
    if rules is None:
        _refuse_atari_rules(play, env_id)
    caps = [cap for cap in (play.max_steps, limit) if cap]
    return Protocol(
        env_id=env_id,
        epsilon=play.epsilon or 0.0,
        max_steps=min(caps, default=DEFAULT_MAX_STEPS),
        atari=rules,
        pixels=pixels if rules else None,
        risk=play.risk,
        noisy=bool(play.noisy),
        action_mask=bool(play.action_mask),
        sample=bool(play.sample),
        simulations=play.simulations,
        env_factory=env_factory,
        env_kwargs=dict(sorted(kwargs.items())),
    )


def protocol_on(
    env: EnvInfo, play: PlaySettings, pixels: Pixels, env_factory: str | None = None
) -> Protocol:
    """With what only making the environment shows: its own time limit, and its identity."""
    caps = [cap for cap in (play.max_steps, env.step_limit) if cap]
    play = play.model_copy(update={"max_steps": min([*caps, MAX_STEPS]) if caps else None})
    protocol = resolve_protocol(play, pixels, env_factory)
    return protocol.model_copy(update={"env_identity": env.identity})


def refuse_atari_variant(spec: EnvSpec) -> None:
    """Anyone can register or make an Atari game with other arguments than ALE's own ids have."""
    given = {key for key, value in spec.kwargs.items() if value is not None}
    given -= {"render_mode", "obs_type"}
    if odd := sorted(given ^ {"game", "frameskip", *ATARI_KWARGS}):
        raise BadInput(
            f"{spec.id} {'sets' if odd[0] in given else 'lacks'} {odd[0]}, unlike evalsvc's Atari "
            "games. Make the environment, as the agent sees it, in a function, and name it with "
            "--env-factory."
        )


def _time_limit(spec: EnvSpec, kwargs: dict[str, Any]) -> int | None:
    if (steps := kwargs.get("max_episode_steps")) is None:
        return spec.max_episode_steps
    if type(steps) is not int or not (steps == -1 or 0 < steps <= MAX_STEPS):
        raise BadInput(f"max_episode_steps is {steps!r:.80}. Use 1 to {MAX_STEPS:,}, or -1.")
    return None if steps == -1 else steps


def _as_rules(kwargs: dict[str, Any]) -> dict[str, Any]:
    if others := sorted(kwargs.keys() - ATARI_KWARGS):
        raise BadInput(
            f"evalsvc's Atari preprocessing takes no {others[0]}, only {', '.join(ATARI_KWARGS)} "
            "and obs_type=ram. Make the environment in a function, and name it with --env-factory."
        )
    return {ATARI_KWARGS[key]: value for key, value in kwargs.items()}


def _random_frame_skip(spec: EnvSpec) -> str:
    return (
        f"{spec.id} draws its frame skip from 2 to 4 at each step, and evalsvc's Atari "
        f"preprocessing needs a fixed one. For a skip of 4, use --env {spec.name}NoFrameskip-"
        f"v{spec.version}. To keep the random skip, build the environment as in training and "
        "name it with --env-factory MODULE:FACTORY."
    )


def _refuse_atari_rules(play: PlaySettings, env_id: str) -> None:
    stated = play.model_dump(include={"sticky_prob", "noop_max", "max_frames", "serve"})
    if names := [name for name, value in stated.items() if value and value != "none"]:
        raise BadInput(
            f"{', '.join(names)} can be set only for an Atari env id, not for {env_id}. "
            "Leave out the Atari protocol, and use --epsilon or --max-steps."
        )
