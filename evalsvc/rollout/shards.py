"""A finished episode as one file, named by its seed and written whole."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from evalsvc.spec.episode import Episode, Probes
from evalsvc.system.files import atomic_path

FEWEST_PROBES_AN_EPISODE = 8


def shard_path(folder: Path, seed: int) -> Path:
    return folder / f"{seed}.safetensors"


def encode_shard(episode: Episode, probes: Probes) -> bytes:
    values = {field.name: getattr(episode, field.name) for field in fields(episode)}
    del values["seed"]  # it is the file's name, so that a copy serves another seed
    arrays = {
        name: np.ascontiguousarray(value)
        for name, value in values.items()
        if isinstance(value, np.ndarray)
    }
    scalars = {name: value for name, value in values.items() if name not in arrays}
    seen = probes.observations
    arrays["probe_steps"] = probes.steps
    arrays["probe_bytes"] = np.frombuffer(zlib.compress(seen.data, level=1), np.uint8)
    layout = {"dtype": seen.dtype.name, "shape": seen.shape}
    return save(arrays, {"episode": json.dumps(scalars), "probe_layout": json.dumps(layout)})


def write_shard(folder: Path, seed: int, shard: bytes) -> None:
    # One that a power cut damages is not `is_whole`, and is played again.
    with atomic_path(shard_path(folder, seed), durable=False) as partial:
        partial.write_bytes(shard)


def copy_shard(folder: Path, original: int, seed: int) -> None:
    write_shard(folder, seed, shard_path(folder, original).read_bytes())


def is_whole(folder: Path, seed: int) -> bool:
    try:
        with _open(folder, seed):
            return True
    except (OSError, SafetensorError):
        return False


def read_episode(folder: Path, seed: int) -> Episode:
    with _open(folder, seed) as shard:
        names = [name for name in shard.offset_keys() if not name.startswith("probe_")]
        arrays = {name: shard.get_tensor(name) for name in names}
        return Episode(seed=seed, **json.loads(shard.metadata()["episode"]), **arrays)


def sample_probes(folder: Path, seeds: Sequence[int], limit: int) -> Probes:
    """Up to `limit` of the states that the shards keep, spread evenly over the episodes."""
    chosen = _spread(len(seeds), max(1, limit // FEWEST_PROBES_AN_EPISODE))
    observations, steps = [], []
    origins: list[int] = []
    for left, place in zip(range(len(chosen), 0, -1), chosen, strict=True):
        with _open(folder, seeds[place]) as shard:
            layout = json.loads(shard.metadata()["probe_layout"])
            raw = zlib.decompress(shard.get_tensor("probe_bytes"))
            kept_steps = shard.get_tensor("probe_steps")
        rows = _spread(len(kept_steps), (limit - len(origins)) // left)
        observations.append(np.frombuffer(raw, layout["dtype"]).reshape(layout["shape"])[rows])
        origins += [seeds[place]] * len(rows)
        steps.append(kept_steps[rows])
    return Probes(
        observations=np.concatenate(observations),
        seeds=np.array(origins),
        steps=np.concatenate(steps),
    )


def _spread(available: int, wanted: int) -> NDArray[np.int64]:
    count = min(available, wanted)
    return np.arange(count) * available // count


def _open(folder: Path, seed: int) -> Any:
    return safe_open(shard_path(folder, seed), "numpy")
