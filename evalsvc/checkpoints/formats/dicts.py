"""Reads what a saved dict says of itself: ours, the Breakout series' or a library's."""

from typing import Any

from evalsvc.checkpoints.contents import Contents, count
from evalsvc.checkpoints.formats.d3rlpy import is_d3rlpy_weights, read_d3rlpy_weights
from evalsvc.checkpoints.formats.muzero import is_muzero_general, read_muzero_general
from evalsvc.checkpoints.formats.sb3 import is_saved_policy, read_saved_policy
from evalsvc.checkpoints.formats.skrl import is_skrl, read_skrl
from evalsvc.checkpoints.native import is_native, read_native
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.sb3_policy import describe_policy, is_actor_critic
from evalsvc.system.errors import BadInput

SERIES_VERSIONS = (1, 2, 3)
_SERIES_RULES = {
    "env": "ALE/Breakout-v5",
    "serve": "fire",
    "max_steps": 27_000,
    "life_loss_terminal": False,
    "pixels": "gymnasium",
    "activation": "relu",
    "scaling": "standard",
    "centring": "mean",
    "head": "scalar",
}
_STEP_KEYS = ("global_step", "total_steps", "num_timesteps", "env_step", "steps", "step")


def read_dict(tree: dict[str, Any], container: str) -> Contents:
    if is_native(tree):
        return read_native(tree)
    if {"format_version", "online_network", "model_config"} <= tree.keys() and any(
        "feature_extractor.features.0." in name for name in tree["online_network"]
    ):
        return _read_series(tree)
    if tree.keys() == {"model_weights", "args"} and isinstance(tree["args"], dict):
        return _read_cleanrl(tree["model_weights"], tree["args"])
    if is_saved_policy(tree):
        return read_saved_policy(tree, container)
    if is_muzero_general(tree):
        return read_muzero_general(tree)
    if is_actor_critic(tree):  # the state dict of a Stable-Baselines3 policy
        weights, stated = describe_policy(tree, None)
        return Contents(format=container, body=weights, stated=Reading(**stated))
    if is_skrl(tree):
        return read_skrl(tree)
    if is_d3rlpy_weights(tree):
        return read_d3rlpy_weights(tree)
    steps = (count(tree.get(key)) for key in _STEP_KEYS)
    return Contents(
        format=container,
        body=tree,
        step=next((step for step in steps if step is not None), None),
        seed=count(tree.get("seed")),
    )


def _read_series(tree: dict[str, Any]) -> Contents:
    version = count(tree["format_version"])
    if version not in SERIES_VERSIONS:
        raise BadInput(
            f"it is a Breakout series file of format version {version}, and this evalsvc reads "
            f"versions 1 to {SERIES_VERSIONS[-1]}. Upgrade evalsvc to read a newer file."
        )
    config, weights = tree.get("config") or {}, tree["online_network"]
    facts = {key: config.get(key) for key in ("gamma", "reward_clip")}
    dueling = any("value_stream." in name for name in weights)
    double = tree.get("algorithm") == "double_dqn"
    return Contents(
        format="breakout-series",
        body=weights,
        describes_itself=True,
        stated=Reading.checked(_SERIES_RULES | facts, "its config"),
        algorithm="-".join(["dueling"] * dueling + ["double"] * double) or "dqn",
        step=count(tree.get("global_step")),
        seed=count(config.get("seed")),
    )


def _read_cleanrl(weights: dict[str, Any], args: dict[str, Any]) -> Contents:
    """Its C51 scripts save their arguments too, but not their network's code or wrappers."""
    stated = {"env": args.get("env_id"), "gamma": args.get("gamma")}
    if "n_atoms" in args and "atoms" not in weights:  # with JAX the support is no weight
        stated |= {key: args.get(key) for key in ("v_min", "v_max")}
    return Contents(
        format="cleanrl",
        body=weights,
        stated=Reading.checked(stated, "its args"),
        wrapper_skips_frames=bool(stated["env"]),
        algorithm="c51" if "n_atoms" in args else None,
        step=count(args.get("total_timesteps")),
        seed=count(args.get("seed")),
    )
