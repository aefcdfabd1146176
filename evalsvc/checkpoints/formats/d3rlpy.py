"""Reads d3rlpy's files: `save` keeps the settings with the weights, and `save_model` does not."""

import json
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents, Doubt, count
from evalsvc.checkpoints.formats.containers import read_torch
from evalsvc.checkpoints.reading import SCALING_KEYS, Reading
from evalsvc.system.errors import BadInput

_GREEDY = ("dqn", "double_dqn", "nfq", "discrete_cql")
"""The algorithms that act on their Q-network alone."""
_HEADS = {"mean": "scalar", "qr": "quantile"}
_ENCODERS = ("default", "vector", "pixel")


def is_d3rlpy_weights(tree: dict[str, Any]) -> bool:
    return {"q_funcs", "targ_q_funcs"} <= tree.keys()


def read_d3rlpy_weights(tree: dict[str, Any]) -> Contents:
    scaler = Doubt(
        "d3rlpy's save_model wrote it, and that leaves out the observation scaler. Give the .d3 "
        "file that save writes. Or in a spec give the scaler's offset and divisor, or "
        'scaling = "none" if there was no scaler.',
        SCALING_KEYS,
    )
    return Contents(format="d3rlpy", body=tree, doubts=(scaler,))


def is_d3rlpy(tree: dict[str, Any]) -> bool:
    return tree.keys() == {"torch", "config", "version"}


def read_d3rlpy(tree: dict[str, Any]) -> Contents:
    document = json.loads(tree["config"])
    algorithm, config = document["config"]["type"], document["config"]["params"]
    head, encoder = config.get("q_func_factory", {}).get("type"), config.get("encoder_factory", {})
    for what, found, known in (
        ("algorithm", algorithm, _GREEDY),
        ("Q function", head, tuple(_HEADS)),
        ("encoder", encoder.get("type"), _ENCODERS),
        ("n_critics", config.get("n_critics"), (1,)),
    ):
        if found not in known:
            raise BadInput(
                f"its d3rlpy {what} is {found!s:.40}, and evalsvc reads "
                f"{', '.join(map(str, known))}. Export its Q-values to ONNX, and evaluate that."
            )
    stated = {"head": _HEADS[head]} | _encoder(encoder["params"])
    stated |= _scaler(**config["observation_scaler"])
    if config["reward_scaler"]["type"] == "none":  # else Q is in units that no score has
        stated |= {"gamma": config["gamma"]}
    return Contents(
        format="d3rlpy",
        body=read_torch(tree["torch"])["q_funcs"],
        describes_itself=True,
        stated=Reading.checked(stated, "its config"),
        stated_off_atari=Reading(reward_clip=False) if "gamma" in stated else Reading(),
        actions=count(document["action_size"]),
        algorithm=algorithm,
    )


def _encoder(settings: dict[str, Any]) -> dict[str, Any]:
    last = settings.get("last_activation") or settings["activation"]
    last = "none" if settings.get("exclude_last_activation") else last
    return {
        "activation": settings["activation"].replace("swish", "silu"),
        "feature_activation": last.replace("swish", "silu"),
        "strides": [stride for _, _, stride in settings.get("filters", ())] or None,
        "norm_position": "after",
    }


def _scaler(type: str, params: dict[str, Any]) -> dict[str, Any]:
    match type:
        case "none" | "pixel":
            return {"scaling": "none", "divisor": 255.0 if type == "pixel" else 1.0}
        case "standard":
            offset, divisor = np.array(params["mean"]), np.array(params["std"]) + params["eps"]
        case "min_max":
            low, high = np.array(params["minimum"]), np.array(params["maximum"])
            offset, divisor = (low + high) / 2, (high - low) / 2
        case _:
            raise BadInput(f"its observation scaler is {type:.40}, which evalsvc cannot apply.")
    return {"offset": offset.ravel().tolist(), "divisor": divisor.ravel().tolist()}
