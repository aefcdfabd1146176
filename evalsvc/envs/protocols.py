"""Named protocols, and how partial settings resolve into a whole one."""

import math
from pathlib import Path

from gymnasium.envs.registration import EnvSpec

from evalsvc.envs.registry import env_spec, is_atari
from evalsvc.spec.atari import AtariRules, Pixels
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.system.errors import BadInput
from evalsvc.system.files import read_settings

FRAME_SKIP = 4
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
    return PlaySettings.checked(read_settings(Path(name)), str(name))


def resolve_protocol(
    play: PlaySettings, pixels: Pixels, env_factory: str | None = None
) -> Protocol:
    """Fill what `play` leaves open from the env id's own rules and the standard ones."""
    rules, limit = None, None
    if env_factory:
        env_id = play.env or "custom"
    elif play.env is None:
        raise BadInput("No environment is named. Add --env ID, such as --env ALE/Pong-v5.")
    else:
        spec = env_spec(play.env)
        env_id, limit = spec.id, spec.max_episode_steps
        if is_atari(spec):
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
            rules = AtariRules.model_validate(standard | stated)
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
        env_factory=env_factory,
    )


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
