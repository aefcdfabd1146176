"""Reads what lies beside an SB3 zip: an RL Zoo folder, or VecNormalize's statistics."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.contents import Doubt
from evalsvc.checkpoints.formats.vecnormalize import (
    USUAL_NAMES,
    LastObservation,
    read_normalisation,
)
from evalsvc.system.errors import BadInput

MAX_YAML_BYTES = 100_000
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_WORDS = {"null": None, "~": None, "true": True, "false": False}


@dataclass(slots=True)
class Surroundings:
    stated: dict[str, Any] = field(default_factory=dict)
    stated_on_atari: dict[str, Any] = field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    frame_stack: str | None = None
    needs_factory: str | None = None
    """What training did to the environment that evalsvc cannot do by itself."""


def read_surroundings(path: Path, last: LastObservation | None) -> Surroundings:
    around, folder = Surroundings(), _zoo_folder(path)
    config: dict[str, Any] = {}
    if folder:
        args, config = _read_yaml(folder / "args.yml"), _read_yaml(folder / "config.yml")
        around.stated["env"] = args.get("env") or re.sub("^ALE-", "ALE/", folder.name)
        if (folder / "config.yml").is_file():
            _apply_config(around, config, args.get("env_kwargs") or config.get("env_kwargs") or {})
    statistics, around.doubts = read_normalisation(path, folder or path.parent, last)
    around.stated |= statistics or {}
    if config.get("normalize") and statistics is None:
        missing = (folder or path.parent) / USUAL_NAMES[0]
        raise BadInput(
            f"it was trained with VecNormalize, but {missing} is missing. Copy it there."
        )
    return around


def _zoo_folder(path: Path) -> Path | None:
    """`ENV/` beside `ENV.zip` or `best_model.zip`; in a Hub repository, the zip's own folder."""

    def is_zoo(folder: Path) -> bool:
        return any((folder / name).is_file() for name in ("args.yml", "config.yml"))

    if is_zoo(path.with_suffix("")):
        return path.with_suffix("")
    if (path.parent / "args.yml").is_file() and (path.parent / "config.yml").is_file():
        return path.parent
    run = path.resolve().parent.name
    folders = [
        found.parent
        for found in path.parent.glob("*-v[0-9]*/config.yml")
        # A folder with a zip of its own belongs to this zip too only inside that run's folder.
        if run.startswith(found.parent.name) or not Path(f"{found.parent}.zip").exists()
    ]
    return folders[0] if len(folders) == 1 else None


def _read_yaml(path: Path) -> dict[str, Any]:
    """The zoo's files carry Python tags. BaseLoader ignores all tags and gives only text."""
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_YAML_BYTES:
        raise BadInput(f"{path} is over {MAX_YAML_BYTES:,} bytes, so RL Zoo did not write it.")
    import yaml

    try:
        document = yaml.load(path.read_bytes(), yaml.BaseLoader)
        return _typed(dict(document[0]) if isinstance(document, list) else document or {})
    except (yaml.YAMLError, RecursionError, TypeError, ValueError, LookupError, AttributeError):
        raise BadInput(f"{path} is damaged or is not RL Zoo's. Copy it again.") from None


def _typed(table: dict[str, Any]) -> dict[str, Any]:
    return {k: _WORDS.get(v.lower(), v) if isinstance(v, str) else v for k, v in table.items()}


def _apply_config(around: Surroundings, config: dict[str, Any], kwargs: dict[str, Any]) -> None:
    wrappers = _wrappers(config.get("env_wrapper")) | _wrappers(config.get("vec_env_wrapper"))
    kwargs = {key: value for key, value in _typed(kwargs).items() if key != "render_mode"}
    unknown, around.frame_stack = [], config.get("frame_stack", "1")
    if (atari := wrappers.pop(_ATARI_WRAPPER, None)) is not None:
        around.stated_on_atari = _atari_rules(atari, kwargs)
        own_skip = "1" if "NoFrameskip" in around.stated["env"] else "4"
        if kwargs.pop("frameskip", own_skip) != "1":
            unknown.append("frames skipped by the game itself as well as by AtariWrapper")
    elif config.get("frame_stack") not in (None, "1"):
        unknown.append("frame_stack")
    elif not wrappers:
        around.stated |= {"reward_clip": False, "life_loss_terminal": False}
    unknown += [*wrappers, *(f"env_kwargs {key}" for key in kwargs)]
    around.needs_factory = ", ".join(f"{name:.100}" for name in unknown[:5]) or None


def _wrappers(entry: Any) -> dict[str, dict[str, Any]]:
    """Each wrapper's name with its arguments."""
    wrappers: dict[str, dict[str, Any]] = {}
    for item in entry if isinstance(entry, list) else [entry] if entry else []:
        wrappers |= item if isinstance(item, dict) else {item: {}}
    return {name: _typed(arguments or {}) for name, arguments in wrappers.items()}


def _atari_rules(wrapper: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Takes from `kwargs` what a protocol can hold."""
    by_life = wrapper.get("terminal_on_life_loss", True)
    own_sticky = kwargs.pop("repeat_action_probability", None)
    return {
        "reward_clip": "sign" if wrapper.get("clip_reward", True) else False,
        "life_loss_terminal": by_life,
        "serve": "sb3" if by_life else "sb3_start",
        "noop_max": wrapper.get("noop_max"),
        "frame_skip": wrapper.get("frame_skip", 4),
        "sticky_prob": float(wrapper.get("action_repeat_probability", 0)) or own_sticky,
        "full_action_space": kwargs.pop("full_action_space", None),
    }
