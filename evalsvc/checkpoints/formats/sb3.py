"""Reads Stable-Baselines3 DQN and sb3-contrib QR-DQN zips."""

import base64
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.contents import Contents, count
from evalsvc.checkpoints.formats.containers import read_member, read_pickle, read_torch
from evalsvc.checkpoints.formats.zoo import read_surroundings
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.modules import TORCH_ACTIVATIONS
from evalsvc.checkpoints.structure.state import is_target
from evalsvc.system.errors import BadInput

_ALGORITHMS = {"q_net": "dqn", "quantile_net": "qr-dqn"}
_TORCHS = "torch.nn.modules.activation."
_RELU = f"{_TORCHS}ReLU"
_QUANTILES = {"head": "quantile", "order": "quantile_major"}
_OWN_POLICIES = ("stable_baselines3.dqn.policies", "sb3_contrib.qrdqn.policies")


def read_sb3(archive: zipfile.ZipFile, path: Path) -> Contents:
    data = json.loads(read_member(archive, "data"))
    policy = read_torch(read_member(archive, "policy.pth"))
    online = next(
        (net for net in _ALGORITHMS if any(k.startswith(f"{net}.") for k in policy)), None
    )
    if online is None:
        family = "a PPO or A2C" if "action_net.weight" in policy else "a SAC, TD3 or other"
        raise BadInput(
            f"it is {family} policy from Stable-Baselines3, with no Q-value for each discrete "
            "action. Give a DQN or QR-DQN zip."
        )
    weights = {name: array for name, array in policy.items() if name.startswith(f"{online}.")}
    settings = data.get("policy_kwargs") or {}
    activation = settings.get("activation_fn", _RELU).removeprefix("<class '").removesuffix("'>")
    space = read_pickle(base64.b64decode(data["observation_space"][":serialized:"]))
    if space.origin.name in ("Dict", "Tuple"):
        raise BadInput("it takes Dict observations; export its Q-network to ONNX with one input.")
    shape = space.get("_shape") or space.get("shape") or []
    image = len(shape) == 3 and space["low"].dtype == "uint8"
    image = image and not space["low"].any() and (space["high"] == 255).all()

    stated: dict[str, Any] = {
        "gamma": _number(data.get("gamma")),
        "scaling": "standard" if image and settings.get("normalize_images", True) else "none",
        "layout": "nchw" if image else None,
        "activation": _activations(activation, [*weights]),
    }
    if online == "quantile_net":
        stated |= _QUANTILES
    on_atari: dict[str, Any] = {"pixels": "sb3", "serve": "sb3"}
    if image and shape[1] == shape[2]:
        on_atari |= {"stack": shape[0], "size": shape[1]}
    around = read_surroundings(path)
    stock = data["policy_class"].get("__module__") in _OWN_POLICIES
    stock = stock and "'stable_baselines3." in settings.get(
        "features_extractor_class", "'stable_baselines3."
    )
    return Contents(
        format="sb3",
        body=weights,
        # A policy or feature extractor of the user's own is code that the zip does not describe.
        describes_itself=stock,
        stated=Reading.checked(stated | around.stated, "its data"),
        stated_on_atari=Reading.checked(on_atari | around.stated_on_atari, "its data"),
        needs_factory=around.needs_factory,
        odd_activation=None if stated["activation"] else activation,
        actions=count(_number(data["action_space"].get("n"))),
        algorithm=_ALGORITHMS[online],
        step=count(data.get("num_timesteps")),
        seed=count(data.get("seed")),
    )


def is_saved_policy(tree: dict[str, Any]) -> bool:
    data = tree.get("data")
    return tree.keys() == {"state_dict", "data"} and isinstance(data, dict) and "net_arch" in data


def read_saved_policy(tree: dict[str, Any], container: str) -> Contents:
    """What `model.policy.save` writes: bare weights, with the policy's own arguments."""
    data, weights = tree["data"], tree["state_dict"]
    activation = f"{data['activation_fn'].module}.{data['activation_fn'].name}"
    stated = {
        "activation": _activations(activation, [name for name in weights if not is_target(name)]),
        "scaling": None if data.get("normalize_images", True) else "none",
    } | (_QUANTILES if "n_quantiles" in data else {})
    return Contents(
        format=container,
        body=weights,
        stated=Reading.checked(stated, "its data"),
        odd_activation=None if stated["activation"] else activation,
    )


def _number(field: Any) -> Any:
    """SB3 pickles a numpy scalar, or inside an object keeps it as text."""
    if isinstance(field, dict):
        return read_pickle(base64.b64decode(field[":serialized:"]))
    return float(field) if isinstance(field, str) else field


def _activations(class_name: str, names: list[str]) -> Sequence[str] | None:
    """NatureCNN uses ReLU whatever `activation_fn` is. Null for one that evalsvc lacks."""
    activation = TORCH_ACTIVATIONS.get(class_name.removeprefix(_TORCHS))
    if activation is None:
        return None
    hidden = [name for name in names if name.endswith(".weight")][:-1]
    each = ["relu" if "features_extractor." in name else activation for name in hidden]
    return each if len(set(each)) > 1 else each[:1] or [activation]
