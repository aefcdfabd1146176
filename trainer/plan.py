"""From what a user states to a run that is decided in full."""

import json
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsvc_trainer.muzero.settings import MuZeroSettings
from evalsvc_trainer.own_env import check_games, describe, own_preset
from evalsvc_trainer.presets import known_algorithm, resolve_settings
from evalsvc_trainer.run_folder import Manifest
from evalsvc_trainer.settings import DeepSettings, RunSettings, TabularSettings

from evalsvc.envs.catalog import import_watched
from evalsvc.envs.protocols import protocol_on
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.atari import Pixels
from evalsvc.spec.env_kwargs import kwargs_texts
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.options import split_env
from evalsvc.spec.protocol import PlaySettings, Protocol
from evalsvc.system.errors import BadInput

FLAGS = ("env", "algo", "steps", "seed")
AUTOMATIC = (("precision", "auto"), ("threads", 0))
WHERE_ABSENT = {
    "env_kwargs": None,
    "action_mask": None,
    "normalise": False,
    "layer_norm": False,
    "averaging_steps": 0,
    "exploration_hold": 1,
}
"""What a saved run that lacks the setting was made with."""
SPELLINGS = {"prioritized": "prioritised", "centering": "centring", "lr": "learning_rate"}


@dataclass(frozen=True, slots=True)
class Plan:
    settings: DeepSettings | MuZeroSettings | TabularSettings
    stated: tuple[str, ...]
    """The names of the settings that did not come from a preset."""
    protocol: Protocol
    info: EnvInfo
    env_module: str | None = None

    @property
    def facts(self) -> TrainingFacts:
        settings = self.settings
        return TrainingFacts(
            gamma=settings.gamma,
            reward_clip=settings.reward_clip,
            life_loss_terminal=isinstance(settings, DeepSettings) and settings.life_loss_terminal,
        )

    @property
    def play(self) -> PlaySettings:
        """The game's rules, spelled out so that no later default can change them."""
        rules = self.protocol.atari.model_dump(exclude={"game"}) if self.protocol.atari else {}
        return self.settings.play.overridden_by(PlaySettings(**rules))

    @property
    def env(self) -> str:
        """As a command names it."""
        return ":".join(filter(None, (self.env_module, self.settings.env)))

    def manifest(self) -> Manifest:
        settings = self.settings.model_dump(mode="json")
        return Manifest(
            settings=settings, stated={key: settings[key] for key in self.stated if key in settings}
        )

    def arguments(self) -> list[str]:
        """Those of `evalsvc train` that state this plan."""
        settings = self.settings.model_dump(mode="json")
        settings["env"] = self.env
        words = [word for flag in FLAGS for word in (f"--{flag}", str(settings[flag]))]
        for text in kwargs_texts(settings.pop("env_kwargs", {})):
            words += ["--env-kwarg", text]
        for key in self.stated:
            if key not in FLAGS and settings.get(key) is not None:
                words += ["--set", f"{key}={json.dumps(settings[key], separators=(',', ':'))}"]
        return words

    def command(self, out: Path) -> str:
        return shlex.join(["evalsvc", "train", *self.arguments(), "--out", str(out)])


def respelled(stated: Mapping[str, Any]) -> dict[str, Any]:
    given = {SPELLINGS.get(key, key): value for key, value in stated.items()}
    if len(given) < len(stated):
        raise BadInput("A setting is given twice, in two spellings. Keep one.")
    return given


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value` as typed after --set. The value is TOML, a bare list or a bare word."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise BadInput(f"--set {text!r:.80} needs a key and a value, such as --set n_step=3.")
    key = key.lower().replace("-", "_")
    key = SPELLINGS.get(key, key)
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, value


def make_plan(stated: Mapping[str, Any], resumed: Manifest | None = None) -> Plan:
    """With `resumed`, the run keeps its saved settings, and those stated must agree with them."""
    given = split_env(respelled(stated))
    if module := given.pop("env_module", None):
        import_watched(module)
    if resumed:
        given = resumed.settings | dict(item for item in given.items() if item not in AUTOMATIC)
    if missing := [f"--{flag}" for flag in FLAGS[:3] if flag not in given]:
        raise BadInput(
            f"Training needs {' and '.join(missing)}, as in: "
            "evalsvc train --env CartPole-v1 --algo dqn --steps 60000 --out runs/cartpole"
        )
    core = {flag: given[flag] for flag in FLAGS[:3]} | {"algo": known_algorithm(given["algo"])}
    core |= {key: given[key] for key in ("env_kwargs", "step_timeout") if key in given}
    run = RunSettings.checked(core, "Training")
    info = describe(run.play, run.step_timeout)
    standard = protocol_on(info, run.play, Pixels())
    kwargs = run.env_kwargs if standard.atari else standard.env_kwargs
    run = run.model_copy(update={"env": standard.env_id, "env_kwargs": kwargs})
    found = own_preset(standard, info, run.step_timeout) if standard.own_env else {}
    atari = standard.atari is not None
    settings = resolve_settings(given, run, atari=atari, found=found, resumed=bool(resumed))
    if not isinstance(settings, TabularSettings):
        check_games(settings.games, found)
    if info.atari:  # whose settings can change its actions and its limit
        info = describe(settings.play, run.step_timeout)
    plan = Plan(
        settings,
        tuple(resumed.stated if resumed else given),
        protocol_on(info, settings.play, Pixels()),
        info,
        module,
    )
    if resumed and (changes := changed_settings(resumed.settings, plan.manifest().settings)):
        raise BadInput(
            f"--resume goes on with the same run, but {changes}. "
            "Give the first command's settings, or use another --out."
        )
    return plan


def changed_settings(saved: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """In words; empty if `asked` describes the saved run."""
    absent = {key: value for key, value in WHERE_ABSENT.items() if key in asked}
    changes = [
        f"{key} was {value} and is now {asked.get(key)}"
        for key, value in (absent | dict(saved)).items()
        if asked.get(key) != value
        and (key, asked.get(key)) not in AUTOMATIC
        and key != "step_timeout"
    ]
    return "; ".join(changes[:5])
