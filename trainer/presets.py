"""Defaults for each algorithm and task, and how a user's settings are laid over them."""

import difflib
from collections.abc import Mapping
from typing import Any

from evalsvc_trainer.muzero.settings import ATARI_PRESET, VECTOR_PRESET, MuZeroSettings
from evalsvc_trainer.r2d2.settings import RECURRENT_ALGORITHMS, RecurrentSettings, recurrent_preset
from evalsvc_trainer.settings import DeepSettings, RunSettings, TabularSettings

from evalsvc.system.errors import BadInput

Preset = dict[str, Any]

DEEP_ALGORITHMS: dict[str, Preset] = {
    "dqn": {},
    "double": {"double": True},
    "dueling": {"dueling": True},
    "dueling-double": {"dueling": True, "double": True},
    "c51": {"head": "categorical"},
    "qr-dqn": {"head": "quantile"},
    "iqn": {"head": "implicit"},
    "rainbow": {
        "double": True,
        "dueling": True,
        "prioritised": True,
        "n_step": 3,
        "noisy": True,
        "head": "categorical",
    },
}
TABULAR_ALGORITHMS: dict[str, Preset] = {"q-learning": {}, "double-q-learning": {"double": True}}
ALGORITHMS = DEEP_ALGORITHMS | RECURRENT_ALGORITHMS | {"muzero": Preset()} | TABULAR_ALGORITHMS

_VECTORS: Preset = {
    "hidden": (64, 64),
    "normalise": True,
    "layer_norm": True,
    # With Q near 100, Huber's loss treats the rare terminal step as an outlier and ignores it.
    "loss": "squared",
    # The weights keep moving, and their average is steadier than any one of them.
    "learning_rate": 5e-3,
    "learning_rate_decay": 0.6,
    "averaging_steps": 8000,
    "adam_epsilon": 1e-5,
    "batch_size": 128,
    "train_every": 8,
    "target_every": 64,
    "epsilon_end": 0.03,
    "v_min": -100.0,
    "v_max": 100.0,
    "quantiles": 16,
    "tau_samples": 4,
}
_LARGE_RETURNS: Preset = {"kappa": 10.0}  # at 1, quantiles can ignore a rare terminal step too
_VECTOR_TASKS: dict[str, Preset] = {
    "CartPole": _LARGE_RETURNS | {"v_min": 0.0, "v_max": 110.0},
    "Acrobot": _LARGE_RETURNS | {"v_max": 0.0},
    # Random actions that change at every step never swing the car up the hill.
    "MountainCar": _LARGE_RETURNS | {"exploration_hold": 25, "warmup": 10_000, "v_max": 0.0},
    "LunarLander": _LARGE_RETURNS | {"v_min": -150.0, "v_max": 150.0},
    "evalsvc/RiskyArm": {"warmup": 200, "v_min": -8.0, "v_max": 8.0},
}
_TABULAR_TASKS: dict[str, Preset] = {
    # Plain averages over whole sweeps: the only bias left is the maximum's. Online, rarely tried
    # actions stay near the initial 0, which is itself too high.
    "evalsvc/MaximizationBias": {"gamma": 1.0, "synchronous": True, "step_size_power": 1.0},
    "evalsvc/Roulette": {"gamma": 0.95, "synchronous": True, "epsilon_end": 1.0},
    "evalsvc/GridWorld": {"gamma": 0.95, "epsilon_end": 1.0, "epsilon_power": 0.5},
}


def _atari(steps: int) -> Preset:
    """Short runs warm up, explore and copy the target sooner than the papers' 50M-step runs."""
    return {
        "torso": "nature",
        "hidden": (512,),
        "observation_divisor": (255.0,),
        "reward_clip": True,
        "learning_rate": 1e-4,
        "adam_epsilon": 1.5e-4,
        "batch_size": 32,
        "warmup": min(max(steps // 50, 1000), 20_000),
        "target_every": min(max(steps // 250 // 64 * 64, 1024), 8000),
        "replay_size": 1_000_000,
        "epsilon_end": 0.01,
        "epsilon_steps": min(max(steps // 10, 1), 250_000),
        "overlap": True,
    }


def known_algorithm(name: object) -> str:
    algo = str(name).strip().lower().replace("_", "-")
    if algo not in ALGORITHMS:
        near = difflib.get_close_matches(algo, ALGORITHMS, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise BadInput(f"Unknown algorithm {name!r:.80}.{hint} Use {', '.join(ALGORITHMS)}.")
    return algo


def resolve_settings(
    stated: Mapping[str, Any], run: RunSettings, *, atari: bool, found: Preset, resumed: bool
) -> DeepSettings | MuZeroSettings | TabularSettings:
    """The task's preset, then the algorithm's, then what was stated; `run` is its checked core.

    `found` stands in for the preset of a task that has none. A `resumed` run takes no preset, so
    a setting that is newer than the run stays off.
    """
    core = {"algo": run.algo, "env": run.env, "env_kwargs": run.env_kwargs}
    own, task = ALGORITHMS[run.algo] | dict(stated) | core, run.env.rpartition("-v")[0]
    kind: type[DeepSettings | MuZeroSettings | TabularSettings] = DeepSettings
    if run.algo == "muzero":
        games = {"games": found["games"]} if "games" in found else {}
        kind, preset = MuZeroSettings, ATARI_PRESET if atari else VECTOR_PRESET | games
    elif run.algo in RECURRENT_ALGORITHMS:
        kind, preset = RecurrentSettings, recurrent_preset(own, found, run.steps, atari=atari)
    elif run.algo in TABULAR_ALGORITHMS:
        kind = TabularSettings
        preset = {"epsilon_steps": max(run.steps // 5, 1)} | _TABULAR_TASKS.get(task, {})
    elif atari:
        small = str(own.get("torso")).lower() in ("small", "data-efficient")
        preset = _atari(run.steps) | ({"hidden": (256,)} if small else {})
    else:
        exploration = {"epsilon_steps": max(run.steps // 10, 1)}
        preset = exploration | _VECTORS | _VECTOR_TASKS.get(task, found)
    if "observation_divisor" in own and "normalise" in preset:
        preset["normalise"] = False
    return kind.checked(own if resumed else preset | own, f"Settings of {run.algo}")
