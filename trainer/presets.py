"""Defaults for each algorithm and task, and how a user's settings are laid over them."""

import difflib
from collections.abc import Mapping
from typing import Any

from evalsvc_trainer.muzero.settings import ATARI_PRESET, MuZeroSettings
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
    # With Q near 100, Huber's loss treats the rare terminal step as an outlier and ignores it.
    "loss": "squared",
    "learning_rate": 2e-3,
    "learning_rate_decay": 0.95,
    "adam_epsilon": 1e-5,
    "batch_size": 128,
    "round_steps": 128,
    "target_every": 128,
    "v_min": -100.0,
    "v_max": 100.0,
    "quantiles": 16,
    "tau_samples": 4,
}
_VECTOR_TASKS: dict[str, Preset] = {
    "CartPole": {
        "hidden": (64, 64),
        "observation_divisor": (1.0, 1.0, 0.1, 1.0),
        "v_min": 0.0,
        "v_max": 110.0,
    },
    "Acrobot": {"observation_divisor": (1.0, 1.0, 1.0, 1.0, 4.0, 8.0), "v_max": 0.0},
    "LunarLander": {
        "learning_rate": 1e-3,
        "target_every": 256,
        "v_min": -150.0,
        "v_max": 150.0,
    },
    "evalsvc/RiskyArm": {"hidden": (32, 32), "warmup": 200, "v_min": -8.0, "v_max": 8.0},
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
    stated: Mapping[str, Any], run: RunSettings, *, atari: bool, found: Preset
) -> DeepSettings | MuZeroSettings | TabularSettings:
    """The task's preset, then the algorithm's, then what was stated; `run` is its checked core.

    `found` stands in for the preset of a task that has none.
    """
    task = run.env.rpartition("-v")[0]
    own = (
        ALGORITHMS[run.algo]
        | dict(stated)
        | {"algo": run.algo, "env": run.env, "env_kwargs": run.env_kwargs}
    )
    source = f"Settings of {run.algo}"
    if run.algo == "muzero":
        games = {"games": found["games"]} if "games" in found else {}
        return MuZeroSettings.checked((ATARI_PRESET if atari else games) | own, source)
    if run.algo in RECURRENT_ALGORITHMS:
        preset = recurrent_preset(own, found, run.steps, atari=atari)
        return RecurrentSettings.checked(preset | own, source)
    exploration = {"epsilon_steps": max(run.steps // 5, 1)}
    if run.algo in TABULAR_ALGORITHMS:
        return TabularSettings.checked(exploration | _TABULAR_TASKS.get(task, {}) | own, source)
    preset = _atari(run.steps) if atari else exploration | _VECTORS | _VECTOR_TASKS.get(task, found)
    if atari and str(own.get("torso")).lower() in ("small", "data-efficient"):
        preset["hidden"] = (256,)
    if task == "CartPole" and str(own.get("head")).lower() == "implicit":
        preset["kappa"] = 10.0  # at 1, two seeds of five stayed near a score of 100
    return DeepSettings.checked(preset | own, source)
