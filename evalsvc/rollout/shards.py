"""A shard is a finished episode as one file, named by its seed and guarded by a checksum."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import Episode, SampledStates
from evalsvc.spec.signature import concatenate
from evalsvc.system.errors import MachineError
from evalsvc.system.files import read_cached, write_cached

FEWEST_SAMPLES_AN_EPISODE = 8
SAMPLED = "sampled/"
LARGEST_UNCOMPRESSED_BYTES = 4096
FIELDS = [field.name for field in fields(Episode) if field.name != "seed"]
"""The seed is the file's name, so that a copy serves another seed."""


def shard_path(folder: Path, seed: int) -> Path:
    return folder / f"{seed}.shard"


def encode_shard(episode: Episode, samples: SampledStates) -> bytes:
    """A line of JSON, and then the bytes of the arrays that it lists."""
    values = {name: getattr(episode, name) for name in FIELDS}
    values |= {SAMPLED + name: one for name, one in samples.inputs.items()}
    values[SAMPLED] = samples.steps
    scalars, listed, contents = {}, {}, []
    for name, value in values.items():
        if isinstance(value, np.ndarray):
            content = value.tobytes()
            if packed := name.startswith(SAMPLED) and len(content) > LARGEST_UNCOMPRESSED_BYTES:
                content = zlib.compress(content, 1)
            listed[name] = (value.dtype.char, value.shape, len(content), packed)
            contents.append(content)
        elif value is not None:
            scalars[name] = value
    return b"".join([json.dumps([scalars, listed]).encode(), b"\n", *contents])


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
    scalars, arrays = _opened(folder, seed, sampled=False)
    return Episode(seed=seed, **scalars, **arrays)


def read_samples(folder: Path, seeds: Sequence[int], limit: int) -> SampledStates:
    """Up to `limit` of the states that the shards keep, spread evenly over the episodes."""
    chosen = _spread(len(seeds), max(1, limit // FEWEST_SAMPLES_AN_EPISODE))
    inputs, steps = [], []
    origins: list[int] = []
    for left, place in zip(range(len(chosen), 0, -1), chosen, strict=True):
        _, arrays = _opened(folder, seeds[place], sampled=True)
        kept = arrays.pop(SAMPLED)
        rows = _spread(len(kept), (limit - len(origins)) // left)
        inputs.append({name.removeprefix(SAMPLED): one[rows] for name, one in arrays.items()})
        origins += [seeds[place]] * len(rows)
        steps.append(kept[rows])
    return SampledStates(
        inputs=concatenate(inputs), seeds=np.array(origins), steps=np.concatenate(steps)
    )


def _spread(available: int, wanted: int) -> NDArray[np.int64]:
    count = min(available, wanted)
    return np.arange(count) * available // count


def _opened(folder: Path, seed: int, *, sampled: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its scalars, and either the sampled arrays or the others."""
    header, _, rest = read_shard(folder, seed).partition(b"\n")
    (scalars, listed), arrays, end = json.loads(header), {}, 0
    for name, (dtype, shape, size, packed) in listed.items():
        end += size
        if name.startswith(SAMPLED) == sampled:
            content = rest[end - size : end]
            arrays[name] = np.ndarray(shape, dtype, zlib.decompress(content) if packed else content)
    return scalars, arrays
