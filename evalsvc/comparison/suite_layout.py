"""Sorts a folder's checkpoints by algorithm, game, training seed and step."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym

from evalsvc.checkpoints.find import is_checkpoint
from evalsvc.checkpoints.formats.detect import blaming, read_bytes, read_contents
from evalsvc.checkpoints.load import playable_id
from evalsvc.checkpoints.structure.names import step_in_name, words
from evalsvc.envs.registry import current_env_id
from evalsvc.system.errors import BadInput
from evalsvc.system.files import STORE_FOLDER_SUFFIX

FIELDS = ("algorithm", "env", "seed")
USE_LAYOUT = "Say where the names are, as with --layout '{algorithm}/{env}/{seed}'."
_SEED = re.compile(r"(?i)(?<![a-z0-9])(?:seed|run|trial|s)[-_=]?(\d+)(?![a-z0-9])")
_NUMBER = re.compile(r"(?:^|(?<=[/_-]))(\d+)(?=/|$|__)")
_STEP = re.compile(r"(?i)steps?[-_=]?\d+[km]?|\d+[km]?[-_]?(?:time)?steps")
_LAST = {"final", "last", "latest"}
_PLAIN_WORDS = {"agent", "best", "checkpoint", "checkpoints", "ckpt", "final", "last", "latest"}
_PLAIN_WORDS |= {"model", "models", "policy", "rl", "weights"}


@dataclass(frozen=True, slots=True)
class Training:
    """One training run."""

    algorithm: str
    env: str
    seed: str


def find_trainings(
    folder: Path, layout: str | None, env: str | None
) -> dict[Training, dict[int | None, Path]]:
    """Each one's checkpoints by step, in order. A last one of unknown step is under None."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder. Name the one that holds the training runs.")
    found: dict[Training, list[tuple[int | None, Path]]] = defaultdict(list)
    for path in sorted(_checkpoints(folder)):
        with blaming(path):
            contents = read_contents(read_bytes(path), path)
            where = path.relative_to(folder)
            named = _by_layout(where, layout) if layout else {}
            game = contents.stated.env or env or _env_in(named.get("env") or where.as_posix())
            if not (game := game or named.get("env")):
                raise BadInput(f"neither it nor its path names a game. Give --env. {USE_LAYOUT}")
            if contents.stated.env and current_env_id(game) != env:
                playable_id(game)  # refuses a retired id whose rules may have changed
            algorithm, seed = _by_names(where, game, contents.seed, contents.step)
            algorithm = named.get("algorithm") or algorithm or contents.algorithm or ""
            if not algorithm:
                raise BadInput(f"neither it nor its path names an algorithm. {USE_LAYOUT}")
        step = step_in_name(path.name, sure=True) if contents.step is None else contents.step
        training = Training(algorithm, current_env_id(game), named.get("seed") or seed)
        found[training].append((step, path))
    if not found:
        raise BadInput(f"{folder} holds no checkpoints. Name the folder of the training runs.")
    return {training: _by_step(files) for training, files in found.items()}


def _checkpoints(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if is_checkpoint(entry):
            yield entry
        elif entry.is_dir() and entry.name[0] != "." and entry.suffix != STORE_FOLDER_SUFFIX:
            loops = folder.resolve().is_relative_to(entry.resolve())
            yield from () if loops else _checkpoints(entry)


def _by_step(files: list[tuple[int | None, Path]]) -> dict[int | None, Path]:
    # A "best" checkpoint was chosen by its score, which flatters it.
    files = [file for file in files if "best" not in words(file[1].stem)] or files
    unknown = [path for step, path in files if step is None]
    last = [path for path in unknown if words(path.stem) & _LAST]
    if len(files) > 1 and unknown and (unknown != last or len(last) > 1):
        raise BadInput(
            f"{unknown[0]} does not state its step, and its training run has other checkpoints. "
            f"Put the step in their names, as in step-5000.pt. {USE_LAYOUT}"
        )
    seen: dict[int | None, Path] = {}
    for step, path in files:  # Only a copy that is named for its step, or as the last, may repeat.
        is_copy = _STEP.search(path.stem) or words(path.stem) & _LAST
        if not is_copy and seen.setdefault(step, path) != path:
            raise BadInput(
                f"{seen[step]} and {path} are read as one training run at one step. If they are "
                f"two runs, name their seeds, as in seed-1. {USE_LAYOUT}"
            )
    ordered = sorted(files, key=lambda f: (f[0] is None, f[0], not _STEP.search(f[1].stem)))
    return dict(ordered)


def _by_layout(where: Path, layout: str) -> dict[str, str]:
    names = re.findall(r"\{(.*?)\}", layout)
    if not names or len(set(names)) < len(names) or set(names) - set(FIELDS):
        raise BadInput(f"--layout takes each of {', '.join(FIELDS)} at most once. {USE_LAYOUT}")
    pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+?)", re.escape(layout.strip("/")))
    pattern = pattern.replace(r"\*", "[^/]*") + r"(/.*|\.[A-Za-z]\w*)?"
    if not (match := re.fullmatch(pattern, where.as_posix())):
        raise BadInput(f"its path does not fit --layout {layout}. Change one of them.")
    return match.groupdict()


def _env_in(text: str) -> str | None:
    """The registered id that is spelt out there; an id's `/` may be `-` or `_`."""
    plain = re.sub("[/_]", "-", text).lower()
    ids = [one for one in gym.registry if re.sub("[/_]", "-", one).lower() in plain]
    retired = re.search(r"[A-Z][A-Za-z0-9]*-v\d+", text)
    return max(ids, key=len) if ids else retired and retired[0]


def _by_names(
    where: Path, game: str, recorded: int | None, step: int | None = None
) -> tuple[str, str]:
    """The seed is the number that the path gives it, and the algorithm what is left of the path."""
    name = re.escape(re.sub(r"(NoFrameskip)?-v\d+$", "", game.rpartition("/")[2]))
    space = re.escape(game.rpartition("/")[0] or "ALE")
    env = rf"(?i)(?<![a-z0-9])({space}[-_/])?{name}(NoFrameskip)?(-v\d+)?(?![a-z0-9])"

    def unless_a_step(match: re.Match[str]) -> str:
        """Checkpoints of one run must not pass for several runs."""
        number = int(match[1])
        is_step = number >= 100 and (number == step or not number % 500)
        named = _SEED.search(match.string[: match.end()].rpartition("/")[2])
        is_seed = number == recorded or (named and named[1] == match[1])
        return "" if is_step and not is_seed else match[0]

    folders = _NUMBER.sub(unless_a_step, re.sub(env, "/", "/".join(where.parent.parts)))
    stem = _NUMBER.sub(unless_a_step, _STEP.sub("", re.sub(env, "/", where.stem)))
    for text in (folders, f"{folders}/{stem}"):
        numbers = [
            match
            for match in _NUMBER.finditer(text)
            # In `nstep-3`, a number that is not the recorded seed belongs to the name.
            if recorded in (None, int(match[1]))
            or not text[: match.start()].rstrip("_-")[-1:].isalnum()
        ]
        if match := _SEED.search(text) or next(iter(numbers), None):
            # CleanRL ends a run's name with the time.
            rest = re.sub(
                r"(?<!\d)\d{10}(?!\d)", "", f"{text[: match.start()]}/{text[match.end() :]}"
            )
            return _name(rest), match[1]
    return _name(folders) or _name(stem), str(where.parent if recorded is None else recorded)


def _name(text: str) -> str:
    parts = (part.strip("-_ .") for part in text.split("/"))
    return "/".join(dict.fromkeys(part for part in parts if words(part) - _PLAIN_WORDS))
