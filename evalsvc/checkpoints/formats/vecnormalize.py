"""Finds and reads the statistics by which Stable-Baselines3's VecNormalize scaled what it saw."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Doubt
from evalsvc.checkpoints.formats.containers import read_pickle
from evalsvc.checkpoints.limits import check_size
from evalsvc.checkpoints.reading import SCALING_KEYS
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

USUAL_NAMES = ("vecnormalize.pkl", "vec_normalize.pkl")
BY_KEY = "by_key"
"""Holds the scaling of each key of a Dict observation, which no spec can state."""
_POSSIBLE_NAME = re.compile(r"(?i)\.(p|pkl|pickle)$|norm|stat|env")


@dataclass(frozen=True, slots=True)
class LastObservation:
    """Where training stopped. Under VecNormalize, `seen` is `raw` normalised."""

    seen: Array
    raw: Array | None
    """If the zip lacks it, VecNormalize's own file has it."""
    was_wrapped: bool | None
    """Whether training had VecNormalize, if the zip shows that."""

    def was_scaled_by(self, stated: dict[str, Any], own_raw: Any) -> bool:
        raw = own_raw if self.raw is None else self.raw
        if not isinstance(raw, np.ndarray) or raw.shape != np.shape(self.seen):
            return False
        if "offset" not in stated:
            return bool(self.was_wrapped) and np.array_equal(raw, self.seen)
        if len(stated["offset"]) != raw.shape[-1]:
            return False
        clip = stated["clip"] or np.inf
        scaled = ((raw - stated["offset"]) / stated["divisor"]).clip(-clip, clip)
        return np.allclose(scaled, self.seen, rtol=1e-4, atol=1e-5)


def own_name(path: Path) -> Path:
    """CheckpointCallback saves `run_vecnormalize_500_steps.pkl` with `run_500_steps.zip`."""
    return path.with_name(re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", path.stem, count=1))


def statistics_beside(path: Path, folder: Path) -> list[Path]:
    """The file that is named as this zip's; if there is none, all VecNormalize files beside it."""
    for named in _named(path, folder):
        if named.is_file():
            return [named]
    others = (x for x in sorted(path.parent.iterdir()) if _POSSIBLE_NAME.search(x.name))
    return [other for other in others if other.is_file() and _is_vecnormalize(other)]


def read_normalisation(
    path: Path, folder: Path, last: LastObservation | None
) -> tuple[dict[str, Any] | None, tuple[Doubt, ...]]:
    """The keys of a spec that VecNormalize's file gives, or why the user must say."""
    files = statistics_beside(path, folder)
    if last and last.was_wrapped is False and folder == path.parent and own_name(path) not in files:
        return None, ()  # they are another model's
    for file in files:
        stated, raw = _read(file)
        if file in _named(path, folder) or (last and last.was_scaled_by(stated, raw)):
            if "offset" in stated:
                log.warning("Observations are normalised as %s says.", file)
            return stated, ()
    if files:
        cause = f"{files[0]} holds VecNormalize statistics, which may be its own. If so, copy them"
    elif last and last.was_wrapped:
        cause = "its last observation shows that it was trained with VecNormalize. Copy that file"
    else:
        return None, ()
    advice = f'to {own_name(path)}. If it saw raw observations, set scaling = "none" in a spec.'
    return None, (Doubt(f"{cause} {advice}", SCALING_KEYS),)


def _named(path: Path, folder: Path) -> list[Path]:
    return [own_name(path), *(folder / name for name in USUAL_NAMES)]


def _is_vecnormalize(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(?s)\x80.*VecNormalize", file.read(256)))


def _read(path: Path) -> tuple[dict[str, Any], Any]:
    """The keys of a spec, and the last raw observation."""
    check_size(path.stat().st_size, f"has a {path.name} of")
    try:
        wrapper = read_pickle(path.read_bytes())
        stated: dict[str, Any] = {}
        if wrapper["norm_obs"]:
            if hasattr(moments := wrapper["obs_rms"], "origin"):
                stated = _scaling(path, wrapper, moments)
            else:
                stated = {BY_KEY: {key: _scaling(path, wrapper, x) for key, x in moments.items()}}
        if wrapper["norm_reward"]:
            scale = float(np.sqrt(wrapper["ret_rms"]["var"] + wrapper["epsilon"]))
            limit = scale * wrapper["clip_reward"]
            stated |= {"reward_scale": scale, "reward_limit": limit if np.isfinite(limit) else None}
        return stated, wrapper.get("old_obs")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadInput(f"{path} is damaged or is not VecNormalize's. Copy it again.") from None


def _scaling(path: Path, wrapper: Any, moments: Any) -> dict[str, Any]:
    if moments["mean"].ndim != 1:
        raise BadInput(f"{path} normalises images, which evalsvc cannot apply.")
    return {
        "offset": tuple(moments["mean"].tolist()),
        "divisor": tuple(np.sqrt(np.abs(moments["var"]) + wrapper["epsilon"]).tolist()),
        "clip": None if wrapper["clip_obs"] == np.inf else wrapper["clip_obs"],
    }
