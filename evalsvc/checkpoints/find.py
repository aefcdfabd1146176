"""Finds the checkpoints in folders, and puts them in the order of training."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from evalsvc.checkpoints.formats.detect import read_bytes, read_contents
from evalsvc.checkpoints.structure.names import step_in_name, words
from evalsvc.checkpoints.structure.state import flatten
from evalsvc.system.errors import BadInput
from evalsvc.system.files import STORE_FOLDER_SUFFIX

_SUFFIXES = {
    *(".pt", ".pth", ".ptm", ".ckpt", ".pkl", ".bin", ".tar", ".dat", ".model", ".zip"),
    *(".safetensors", ".onnx", ".cleanrl_model", ".h5", ".keras", ".pt2", ".d3", ".msgpack"),
    ".checkpoint",
}
_SIDE_WORDS = {"optimizer", "optim", "buffer", "replay", "resume"}
_SIDE_WORDS |= {"vecnormalize", "normalize", "stats", "rms"}
_OTHER_SUFFIXES = {".tmp", ".temp", ".part", ".partial", ".crdownload", ".bak"}
_START = re.compile(rb"(?s)PK\x03\x04.{26}(data|[^/]*/data\.pkl)|\x80.{1,11}\x8a\x0al\xfc")
"""Of a Stable-Baselines3 zip, a torch zip or an old torch file."""


def find_checkpoints(paths: Iterable[Path | str]) -> list[Path]:
    """Each file once, with those whose step is unknown last.

    A path that is no folder is kept whatever it is, so that reading it can say what is wrong.
    """
    found: dict[Path, None] = {}
    for path in map(Path, paths):
        inside = _search(path) if path.is_dir() else [path]
        if not inside:
            raise BadInput(f"{path} holds no checkpoints. Give their folder, or the files.")
        found |= dict.fromkeys(inside)
    return sorted(found, key=_step) if len(found) > 1 else list(found)


def is_checkpoint(path: Path) -> bool:
    """Whether a file in a folder is meant as a checkpoint, be it sound or not."""
    if path.name.startswith(".") or not path.is_file():
        return False
    if words(path.stem) & _SIDE_WORDS and not _holds_a_network(path):
        return False
    if path.suffix.lower() in (".npy", ".npz"):  # more often scores than a table
        return bool(words(path.stem) & {"q", "qtable", "table"}) and _holds_a_network(path)
    if path.suffix.lower() in _SUFFIXES:
        return True
    if path.suffix.lower() in _OTHER_SUFFIXES:
        return False
    with path.open("rb") as file:
        return bool(_START.match(file.read(512)))


def _search(folder: Path) -> list[Path]:
    """The folder's own checkpoints; if it has none, those of its subfolders."""
    try:
        entries = sorted(folder.iterdir())
        if own := [entry for entry in entries if is_checkpoint(entry)]:
            return own
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from None
    entries = [entry for entry in entries if entry.suffix != STORE_FOLDER_SUFFIX]
    folders = (e for e in entries if e.is_dir() and not e.is_symlink() and e.name[0] != ".")
    return [path for inner in folders for path in _search(inner)]


def _holds_a_network(path: Path) -> bool:
    """For a name such as `prioritized_replay_dqn.pt`, which only sounds like a side file."""
    if path.stat().st_size > 256 << 20 or "resume" in words(path.stem):
        return False
    try:
        body = read_contents(read_bytes(path), path).body
        return not isinstance(body, dict) or bool(flatten(body).arrays)
    except BadInput:
        return False


def _step(path: Path) -> float:
    step = step_in_name(path.name, sure=True)
    if step is None:
        try:
            step = read_contents(read_bytes(path), path).step
        except BadInput:
            step = None  # reported when its turn comes
    if step is None:
        step = step_in_name(path.name)
    return math.inf if step is None else step
