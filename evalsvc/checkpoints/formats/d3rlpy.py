"""Reads d3rlpy's files: `save` keeps the settings with the weights, and `save_model` does not."""

import json
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents, Doubt, count
from evalsvc.checkpoints.formats.containers import read_torch
from evalsvc.checkpoints.reading import SCALING_KEYS, Reading
from evalsvc.system.errors import BadInput

_ACTING = dict.fromkeys(("dqn", "double_dqn", "nfq", "discrete_cql"), "q_funcs")
_ACTING |= {"discrete_bc": "imitator", "discrete_sac": "policy"}
"""The algorithms that act on one network alone, with its name."""
_HEADS = {"mean": "scalar", "qr": "quantile", "iqn": "implicit", None: "policy"}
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
    encoder = config.get("encoder_factory") or config.get("actor_encoder_factory", {})
    q_function = config["q_func_factory"] if _ACTING.get(algorithm) == "q_funcs" else {}
    for what, found, known in (
        ("algorithm", algorithm, _ACTING),
        ("Q function", q_function.get("type"), _HEADS),
        ("encoder", encoder.get("type"), _ENCODERS),
        ("n_critics", config["n_critics"] if q_function else 1, (1,)),
    ):
        if found not in known:
            raise BadInput(
                f"its d3rlpy {what} is {found!s:.40}, and evalsvc reads "
                f"{', '.join(str(one) for one in known if one)}. Export its Q-values to ONNX, and "
                "evaluate that."
            )
    weights = read_torch(tree["torch"])[_ACTING[algorithm]]
    depth = sum("_encoder." in name and x.ndim > 1 for name, x in weights.items())
    stated = {"head": _HEADS[q_function.get("type")]} | _encoder(encoder["params"], depth)
    if stated["head"] == "implicit":
        taus = np.linspace(0, 1, min(q_function["params"]["n_greedy_quantiles"], 10_001))
        stated |= {"embedding": "0._embed", "first_cosine": 1, "taus": taus.tolist()}
    stated |= _scaler(**config["observation_scaler"])
    if config["reward_scaler"]["type"] == "none":
        stated |= {"gamma": config["gamma"]}
    else:
        stated |= {"normalised_rewards": True}
    return Contents(
        format="d3rlpy",
        body=weights,
        describes_itself=True,
        stated=Reading.checked(stated, "its config"),
        stated_off_atari=Reading(reward_clip=False) if "gamma" in stated else Reading(),
        actions=count(document["action_size"]),
        algorithm=algorithm,
    )


def _encoder(settings: dict[str, Any], depth: int) -> dict[str, Any]:
    last = settings.get("last_activation") or settings["activation"]
    last = "none" if settings.get("exclude_last_activation") else last
    return {
        "activation": [settings["activation"].replace("swish", "silu")] * max(depth, 1),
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
