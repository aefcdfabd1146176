"""A shard is a finished episode as one file, named by its seed and guarded by a checksum."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from evalsvc.spec.episode import Episode, SampledStates
from evalsvc.spec.signature import Arrays, concatenate
from evalsvc.system.errors import MachineError
from evalsvc.system.files import read_cached, write_cached

FEWEST_SAMPLES_AN_EPISODE = 8
SAMPLED = "sampled/"


def shard_path(folder: Path, seed: int) -> Path:
    return folder / f"{seed}.shard"


def encode_shard(episode: Episode, samples: SampledStates) -> bytes:
    values = {field.name: getattr(episode, field.name) for field in fields(episode)}
    del values["seed"]  # it is the file's name, so that a copy serves another seed
    arrays = {
        name: np.ascontiguousarray(value)
        for name, value in values.items()
        if isinstance(value, np.ndarray)
    }
    header = {
        "scalars": {name: value for name, value in values.items() if name not in arrays},
        "steps": samples.steps.tolist(),
        "inputs": {name: (one.dtype.name, one.shape) for name, one in samples.inputs.items()},
    }
    packed = {SAMPLED + name: zlib.compress(one.data, 1) for name, one in samples.inputs.items()}
    packed["header"] = json.dumps(header).encode()
    return save(arrays | {name: np.frombuffer(data, np.uint8) for name, data in packed.items()})


def write_shard(folder: Path, seed: int, shard: bytes) -> None:
    try:
        write_cached(shard_path(folder, seed), shard)
    except OSError as error:
        raise MachineError(
            f"Cannot save an episode in {folder}: {error.strerror}. Free some space or "
            "choose another --db, then run again; finished episodes are kept."
        ) from None


def is_whole(folder: Path, seed: int) -> bool:
    return read_cached(shard_path(folder, seed)) is not None


def read_shard(folder: Path, seed: int) -> bytes:
    if (shard := read_cached(shard_path(folder, seed))) is None:
        raise MachineError(f"{shard_path(folder, seed)} was lost during the run. Run it again.")
    return shard


def read_episode(folder: Path, seed: int) -> Episode:
    header, arrays = _opened(folder, seed)
    columns: dict[str, Any] = {
        name: array for name, array in arrays.items() if not name.startswith(SAMPLED)
    }
    return Episode(seed=seed, **header["scalars"], **columns)


def read_samples(folder: Path, seeds: Sequence[int], limit: int) -> SampledStates:
    """Up to `limit` of the states that the shards keep, spread evenly over the episodes."""
    chosen = _spread(len(seeds), max(1, limit // FEWEST_SAMPLES_AN_EPISODE))
    inputs, steps = [], []
    origins: list[int] = []
    for left, place in zip(range(len(chosen), 0, -1), chosen, strict=True):
        header, arrays = _opened(folder, seeds[place])
        rows = _spread(len(header["steps"]), (limit - len(origins)) // left)
        inputs.append(
            {
                name: np.frombuffer(zlib.decompress(arrays[SAMPLED + name].data), dtype).reshape(
                    shape
                )[rows]
                for name, (dtype, shape) in header["inputs"].items()
            }
        )
        origins += [seeds[place]] * len(rows)
        steps.append(np.array(header["steps"])[rows])
    return SampledStates(
        inputs=concatenate(inputs), seeds=np.array(origins), steps=np.concatenate(steps)
    )


def _spread(available: int, wanted: int) -> NDArray[np.int64]:
    count = min(available, wanted)
    return np.arange(count) * available // count


def _opened(folder: Path, seed: int) -> tuple[dict[str, Any], Arrays]:
    arrays = load(read_shard(folder, seed))
    return json.loads(arrays.pop("header").tobytes()), arrays
