"""Finds and reads the statistics by which Stable-Baselines3's VecNormalize scaled observations."""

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
_POSSIBLE_NAME = re.compile(r"(?i)\.(p|pkl|pickle)$|norm|stat|env")


@dataclass(frozen=True, slots=True)
class LastObservation:
    """Where training stopped. Under VecNormalize, `seen` is `raw` normalised."""

    seen: Array
    raw: Array
    low: Array
    high: Array

    def was_scaled_by(self, stated: dict[str, Any]) -> bool:
        if len(stated.get("offset", ())) != self.raw.shape[-1]:
            return False
        clip = stated["clip"] or np.inf
        scaled = ((self.raw - stated["offset"]) / stated["divisor"]).clip(-clip, clip)
        return np.allclose(scaled, self.seen, rtol=1e-4, atol=1e-5)

    @property
    def was_scaled(self) -> bool:
        seen, raw = (((self.low <= x) & (x <= self.high)).all() for x in (self.seen, self.raw))
        return bool(raw and not seen)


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
    for file in files:
        stated = _read(file)
        if file in _named(path, folder) or (last and last.was_scaled_by(stated)):
            if "offset" in stated:
                log.warning("Observations are normalised as %s says.", file)
            if "gamma" in stated:
                log.warning("It learned Q in normalised rewards, so its gap cannot be measured.")
            return stated, ()
    if files:
        cause = f"{files[0]} holds VecNormalize statistics, which may be its own. If so, copy them"
    elif last and last.was_scaled:
        cause = "its last observation lies out of bounds, as VecNormalize's do. Copy that file"
    else:
        return None, ()
    advice = f'to {own_name(path)}. If it saw raw observations, set scaling = "none" in a spec.'
    return None, (Doubt(f"{cause} {advice}", SCALING_KEYS),)


def _named(path: Path, folder: Path) -> list[Path]:
    return [own_name(path), *(folder / name for name in USUAL_NAMES)]


def _is_vecnormalize(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"(?s)\x80.*VecNormalize", file.read(256)))


def _read(path: Path) -> dict[str, Any]:
    check_size(path.stat().st_size, f"has a {path.name} of")
    try:
        wrapper = read_pickle(path.read_bytes())
        stated: dict[str, Any] = {}
        if wrapper["norm_obs"]:
            moments = wrapper["obs_rms"]
            if moments["mean"].ndim != 1:
                raise BadInput(f"{path} normalises images, which evalsvc cannot apply.")
            stated = {
                "offset": moments["mean"].tolist(),
                "divisor": np.sqrt(np.abs(moments["var"]) + wrapper["epsilon"]).tolist(),
                "clip": None if wrapper["clip_obs"] == np.inf else wrapper["clip_obs"],
            }
        return stated | ({"gamma": None, "reward_clip": None} if wrapper["norm_reward"] else {})
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadInput(f"{path} is damaged or is not VecNormalize's. Copy it again.") from None
