"""Tells a file's kind from its content, and passes it to that kind's reader."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.contents import Contents
from evalsvc.checkpoints.formats import containers
from evalsvc.checkpoints.formats.d3rlpy import is_d3rlpy, read_d3rlpy
from evalsvc.checkpoints.formats.dicts import read_dict
from evalsvc.checkpoints.formats.flax import read_flax, read_msgpack
from evalsvc.checkpoints.formats.keras import HDF5_START, read_keras, read_keras_zip
from evalsvc.checkpoints.formats.sb3 import read_sb3
from evalsvc.checkpoints.formats.tables import NPY_START, read_npy, read_npz, read_table
from evalsvc.checkpoints.limits import SAVE_ALONE, check_size
from evalsvc.checkpoints.structure.names import words
from evalsvc.checkpoints.structure.state import flatten
from evalsvc.checkpoints.tree import Record
from evalsvc.system.errors import BadInput, EvalsvcError

_TO_ONNX = "Export the network to ONNX with Q as its output, and evaluate that."
_GIVE_MODEL = "Give a torch, Stable-Baselines3, ONNX, Keras or Flax checkpoint, or a Q-table."
_ONNX = re.compile(rb"(?s)\x08[\x01-\x40][\x12\x1a\x22\x28\x32\x3a]")
_FLAX = re.compile(rb"(?s)[\x81-\x8f\xde].{0,4000}(\xa6params|\xa6kernel|\xa4bias)")
_OTHER_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file. Run `git lfs pull`.",
    rb"(\.\./|/|\.git/)\S*annex/objects/": "a git-annex pointer. Run `git annex get`.",
    rb"(?s).{4}TFL3": f"a TensorFlow Lite file. {_TO_ONNX}",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": "a compressed archive. Unpack it first.",
    rb"(?is)\s*<(!doctype|html)": "a web page. Download the raw file instead.",
}


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Puts the file's name before each refusal."""
    try:
        yield
    except BadInput as error:
        error.args = (_as_utf8(f"Cannot use {path}: {error}"),)
        raise


@contextmanager
def parsing() -> Iterator[None]:
    """Bytes from anywhere can break a parser in any way, and every way means the same."""
    try:
        yield
    except EvalsvcError:
        raise
    except Exception as error:
        detail = str(error).partition("\n")[0]
        raise BadInput(
            f"it is cut short or damaged ({type(error).__name__}: {detail:.120}). "
            "Copy or save it again."
        ) from error


def _as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def read_bytes(path: Path) -> bytes:
    """The whole checkpoint: an ONNX file comes with its external data inside."""
    if _as_utf8(str(path)) != str(path):
        raise BadInput("its path is not UTF-8 text, which the store needs. Rename it.")
    try:
        if path.is_dir():
            raise BadInput("it is a folder. Give one checkpoint file.")
        if not path.is_file():
            zipped = Path(f"{path}.zip")  # Stable-Baselines3 adds the suffix by itself
            advice = f"Did you mean {zipped}?" if zipped.is_file() else "Check the path."
            raise BadInput(f"there is no such file. {advice}")
        check_size(path.stat().st_size, "takes")
        data = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{error.strerror}. Check the path and its permissions.") from None
    if not data:
        raise BadInput("it is empty. Copy or save it again.")
    if _ONNX.match(data) and b"location" in data:
        from evalsvc.checkpoints.graphs.onnx_file import with_external_data

        with parsing():
            return with_external_data(data, path)
    return data


def checkpoint_sha256(path: Path) -> str:
    """Of the file, and of any weights that it keeps in other files."""
    with blaming(path):
        return hashlib.sha256(read_bytes(path)).hexdigest()


def read_contents(data: bytes, path: Path) -> Contents:
    with parsing():
        if data.startswith(containers.ZIP_START):
            return _read_zip(data, path)
        if containers.is_legacy_torch(data):
            return _read_tree(containers.read_torch(data), "torch-legacy")
        if containers.is_safetensors(data):
            return read_dict(containers.read_safetensors(data), "safetensors")
        if data.startswith(HDF5_START):
            return read_keras(data)
        if data.startswith(NPY_START):
            return _read_plain(read_npy(data))
        if _FLAX.match(data):
            return read_flax(read_msgpack(data))
        for start, kind in _OTHER_KINDS.items():
            if re.match(start, data[:512]):
                raise BadInput(f"it is {kind}")
        if re.match(rb"\x80[\x02-\x05]", data):
            _check_pickle(data)
            return _read_plain(containers.read_pickle(data))
        if _ONNX.match(data):
            from evalsvc.checkpoints.graphs.onnx_file import read_onnx

            return read_onnx(data)
    raise BadInput(f"it is not a checkpoint of any known kind, or is cut short. {_GIVE_MODEL}")


def _read_zip(data: bytes, path: Path) -> Contents:
    archive = containers.open_archive(data)
    names = set(archive.namelist())
    if "data" in names and "policy.pth" in names:
        return read_sb3(archive, path)
    if any(name.endswith("/constants.pkl") for name in names):
        raise BadInput(f"it is TorchScript, which is code. {SAVE_ALONE}")
    if any(name.endswith("/data.pkl") for name in names):
        return _read_tree(containers.read_torch(data), "torch")
    if "model.weights.h5" in names:
        return read_keras_zip(archive)
    if any(name.endswith("/archive_format") for name in names):
        from evalsvc.checkpoints.formats.pt2 import read_pt2

        return read_pt2(archive)
    if all(name.endswith(".npy") for name in names):
        return _read_plain(read_npz(archive))
    if "parameter_list" in names:
        raise BadInput(f"it is from Stable Baselines 2, which used TensorFlow. {_TO_ONNX}")
    raise BadInput("it is a zip of other files. Unpack it, and give the checkpoint inside.")


def _read_tree(tree: Any, container: str) -> Contents:
    if isinstance(tree, Record) and "Buffer" in tree.origin.name:
        raise BadInput("it is a replay buffer. Give the model saved beside it.")
    if isinstance(tree, list):
        tree = {str(index): item for index, item in enumerate(tree)}
    if not isinstance(tree, dict):
        raise BadInput(f"it holds a single {type(tree).__name__}, not a network. {SAVE_ALONE}")
    return read_dict(tree, container)


def _read_plain(saved: Any) -> Contents:
    """What pickle or NumPy saved."""
    if isinstance(saved, dict) and is_d3rlpy(saved):
        return read_d3rlpy(saved)
    if table := read_table(saved):
        return table
    if isinstance(saved, dict) and any("kernel" in words(name) for name in flatten(saved).outside):
        return read_flax(saved)
    raise BadInput(f"it holds plain values, but no Q-table. {_GIVE_MODEL}")


def _check_pickle(data: bytes) -> None:
    """Judged by its first names alone: a replay buffer can take gigabytes."""
    start = data[:4096]
    if re.search(rb"Buffer|[Rr]eplay|deque|Transition", start):
        raise BadInput("it is a replay buffer. Give the model saved beside it.")
    if re.search(rb"jax\.|haiku|keras\.", start):
        raise BadInput(f"it is a pickle of JAX or Keras objects. {_TO_ONNX}")
    if b"VecNormalize" in start:
        raise BadInput("it holds VecNormalize statistics. Give the model's zip beside it.")
