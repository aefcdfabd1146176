"""Reads the zips of Stable-Baselines3 and sb3-contrib."""

import base64
import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.checkpoints.contents import Contents, Doubt, count
from evalsvc.checkpoints.formats.containers import read_member, read_pickle, read_torch
from evalsvc.checkpoints.formats.vecnormalize import BY_KEY, LastObservation
from evalsvc.checkpoints.formats.zoo import read_surroundings
from evalsvc.checkpoints.parts import split_sb3_dict
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.heads import CONTINUOUS
from evalsvc.checkpoints.structure.modules import TORCH_ACTIVATIONS
from evalsvc.checkpoints.structure.sb3_policy import describe_policy, is_actor_critic
from evalsvc.checkpoints.structure.state import is_target, join
from evalsvc.spec.atari import MAX_SIDE, MAX_STACK, MIN_SIDE
from evalsvc.system.errors import BadInput

_ALGORITHMS = {"q_net": "dqn", "quantile_net": "qr-dqn"}
_TORCHS = "torch.nn.modules.activation."
_QUANTILES = {"head": "quantile", "order": "quantile_major"}
_RAW_REWARDS = Reading(reward_clip=False, life_loss_terminal=False)
"""Only SB3's Atari wrapper clips rewards or ends an episode at a lost life."""
_OTHER_WRAPPERS = Doubt(
    "its frames were not stacked by VecFrameStack, so it may not have had SB3's Atari wrapper. In "
    'a spec, set pixels = "gymnasium" and serve = "none" for Gymnasium\'s AtariPreprocessing, or '
    'pixels = "sb3" for AtariWrapper.',
    ("pixels",),
    ({"pixels": "gymnasium", "serve": "none"}, {"pixels": "sb3"}),
)
_OWN_POLICY = re.compile(r"(stable_baselines3|sb3_contrib)\.[\w.]+\.policies")
_TELLING_SETTINGS = {"n_delta": "ars", "cg_max_steps": "trpo", "clip_range": "ppo"}
_UNKNOWN_UNITS = dict.fromkeys(("reward_clip", "reward_scale", "reward_limit"))


def read_sb3(archive: zipfile.ZipFile, path: Path) -> Contents:
    data = json.loads(read_member(archive, "data"))
    policy = {join("", k): x for k, x in read_torch(read_member(archive, "policy.pth")).items()}
    _check_discrete(data["action_space"].get(":type:", "Discrete"))
    settings, module = data.get("policy_kwargs") or {}, data["policy_class"].get("__module__", "")
    usual = "Tanh" if is_actor_critic(policy) else "ReLU"
    activation = settings.get("activation_fn", usual).removeprefix("<class '").removesuffix("'>")
    stock = bool(_OWN_POLICY.fullmatch(module)) and "'stable_baselines3." in settings.get(
        "features_extractor_class", "'stable_baselines3."
    )
    space, parts = _value(data["observation_space"]), None
    if stock and space.origin.name == "Dict":
        policy, parts = split_sb3_dict(policy, space, settings.get("normalize_images", True))
    weights, network = _network(policy, activation)
    algorithm = _algorithm(weights, data, module)
    shape = space.get("_shape") or space.get("shape") or []
    image = len(shape) == 3 and space["low"].dtype == "uint8"
    image = image and not space["low"].any() and (space["high"] == 255).all()

    stated: dict[str, Any] = {
        "action_mask": algorithm == "maskable-ppo",
        "gamma": _value(data.get("gamma")),
        "scaling": "standard" if image and settings.get("normalize_images", True) else "none",
        "layout": "nchw" if image else None,
        **network,
    }
    on_atari: dict[str, Any] = {"pixels": "sb3", "serve": "sb3"}
    if image and shape[0] <= MAX_STACK and MIN_SIDE <= shape[1] == shape[2] <= MAX_SIDE:
        on_atari |= {"stack": shape[0], "size": shape[1]}
    has_q = algorithm in _ALGORITHMS.values()
    around = read_surroundings(path, _last_observation(data, space, on_policy=not has_q))
    if has_q and "reward_scale" in around.stated:
        around.stated |= _UNKNOWN_UNITS | {"normalised_rewards": True}
    elif around.doubts and not has_q:  # the lost statistics may have scaled rewards too
        around.stated["gamma"] = None
    planes, about_frames = shape[0] if image else 1, []
    if planes % 3 == 0 and around.frame_stack != str(planes):
        about_frames.append(_colour_doubt(planes))
    if planes > 1 and _stacked_by_the_env(archive, data):
        about_frames.append(_OTHER_WRAPPERS)
    for key, scaling in around.stated.pop(BY_KEY, {}).items():
        if parts and key in parts:
            parts[key].scaling.update(scaling)
        else:
            raise BadInput(f"VecNormalize scaled its {key:.100}, which only --model could do here.")
    return Contents(
        format="sb3",
        body=weights,
        # A policy or feature extractor of the user's own is code that the zip does not describe.
        describes_itself=stock,
        stated=Reading.checked(stated | around.stated, "its data"),
        stated_on_atari=Reading.checked(on_atari | around.stated_on_atari, "its data"),
        stated_off_atari=Reading() if "reward_clip" in around.stated else _RAW_REWARDS,
        doubts=around.doubts,
        doubts_on_atari=tuple(about_frames),
        wrapper_skips_frames=bool(data.get("num_timesteps")),
        bounds=_common_bounds(space),
        parts=parts,
        needs_factory=around.needs_factory,
        odd_activation=None if _known(activation) else activation,
        actions=count(_value(data["action_space"].get("n"))),
        algorithm=algorithm,
        step=count(data.get("num_timesteps")),
        seed=count(data.get("seed")),
    )


def _check_discrete(space_class: str) -> None:
    kind = space_class.removesuffix("'>").rpartition(".")[2]
    if kind == "Box":
        raise BadInput(CONTINUOUS)
    if kind in ("MultiDiscrete", "MultiBinary"):
        raise BadInput(
            f"it chooses several actions at once ({kind}). evalsvc evaluates agents that choose "
            "one action from a Discrete space."
        )


def _network(policy: dict[str, Any], activation: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights that play, and the keys of a spec that describe them."""
    for online in _ALGORITHMS:
        if weights := {name: x for name, x in policy.items() if name.startswith(f"{online}.")}:
            head = _QUANTILES if online == "quantile_net" else {}
            return weights, {"activation": _activations(activation, [*weights]), **head}
    if not any(name.startswith("action_net.") for name in policy):
        raise BadInput(
            "it is a Stable-Baselines3 zip of a kind that evalsvc does not know. Export its "
            "network to ONNX, with Q or a policy's logits as the output."
        )
    return describe_policy(policy, _known(activation))


def _algorithm(weights: dict[str, Any], data: dict[str, Any], module: str) -> str:
    """A zip does not name its algorithm."""
    modules = {name.partition(".")[0] for name in weights}
    if q_networks := modules & _ALGORITHMS.keys():
        return _ALGORITHMS[q_networks.pop()]
    if "lstm_actor" in modules:
        return "recurrent-ppo"
    if "maskable" in module.lower() or "Maskable" in str(data.get("rollout_buffer_class")):
        return "maskable-ppo"
    return next((name for key, name in _TELLING_SETTINGS.items() if key in data), "a2c")


def _last_observation(
    data: dict[str, Any], space: dict[str, Any], *, on_policy: bool
) -> LastObservation | None:
    seen, raw = (_value(data.get(key)) for key in ("_last_obs", "_last_original_obs"))
    if on_policy:  # these keep a raw observation only under VecNormalize, and only the first
        return None if seen is None else LastObservation(seen, None, was_wrapped=raw is not None)
    if isinstance(seen, dict) and isinstance(raw, dict):  # as one vector, of its vectors
        boxes = {key: x for key, x in space["spaces"].items() if np.ndim(x.get("low")) == 1}
        if boxes:
            seen, raw = (np.hstack([each[key] for key in boxes]) for each in (seen, raw))
            space = {end: np.hstack([x[end] for x in boxes.values()]) for end in ("low", "high")}
    if isinstance(seen, np.ndarray) and isinstance(raw, np.ndarray) and "low" in space:
        inside = [
            ((space["low"] <= x) & (x <= space["high"])).all() for x in (seen, raw) if x.ndim == 2
        ]
        return LastObservation(seen, raw, inside == [False, True] or None) if inside else None
    return None


def _common_bounds(space: dict[str, Any]) -> tuple[float, float] | None:
    lows, highs = (np.unique(space.get(key, ())) for key in ("low", "high"))
    common = len(lows) == len(highs) == 1 and np.abs([lows, highs]).max() < 1e30
    return (float(lows[0]), float(highs[0])) if common else None


def _stacked_by_the_env(archive: zipfile.ZipFile, data: dict[str, Any]) -> bool:
    """SB3's own stack is channels-last, and NumPy 2.3 pickles its transposed view as such."""
    has_notes = "system_info.txt" in archive.namelist()
    notes = read_member(archive, "system_info.txt") if has_notes else b""
    version = re.search(rb"Numpy: (\d+)\.(\d+)", notes)
    if not version or (int(version[1]), int(version[2])) < (2, 3):
        return False
    last = _value(data.get("_last_obs"))
    return isinstance(last, np.ndarray) and last.flags.c_contiguous


def _colour_doubt(planes: int) -> Doubt:
    frames = "one RGB frame" if planes == 3 else f"{planes // 3} RGB frames"
    return Doubt(
        f"its {planes} channels may be {frames} or {planes} grey ones. For colour, build the "
        "environment as in training and name it with --env-factory MODULE:FACTORY. For grey "
        f"frames, set stack = {planes} in a spec.",
        ("stack",),
    )


def is_saved_policy(tree: dict[str, Any]) -> bool:
    data = tree.get("data")
    return tree.keys() == {"state_dict", "data"} and isinstance(data, dict) and "net_arch" in data


def read_saved_policy(tree: dict[str, Any], container: str) -> Contents:
    """What `model.policy.save` writes: bare weights, with the policy's own arguments."""
    data, weights = tree["data"], tree["state_dict"]
    activation = f"{data['activation_fn'].module}.{data['activation_fn'].name}"
    if is_actor_critic(weights):
        weights, stated = describe_policy(weights, _known(activation))
    else:
        online = [name for name in weights if not is_target(name)]
        head = _QUANTILES if "n_quantiles" in data else {}
        stated = {"activation": _activations(activation, online), **head}
    stated["scaling"] = None if data.get("normalize_images", True) else "none"
    return Contents(
        format=container,
        body=weights,
        stated=Reading.checked(stated, "its data"),
        odd_activation=None if _known(activation) else activation,
    )


def _value(field: Any) -> Any:
    """SB3 pickles what JSON cannot hold, or inside an object keeps a number as text."""
    if isinstance(field, dict):
        return read_pickle(base64.b64decode(field[":serialized:"]))
    return float(field) if isinstance(field, str) else field


def _known(class_name: str) -> str | None:
    return TORCH_ACTIVATIONS.get(class_name.removeprefix(_TORCHS))


def _activations(class_name: str, names: list[str]) -> Sequence[str] | None:
    """NatureCNN uses ReLU whatever `activation_fn` is. Null for one that evalsvc lacks."""
    if (activation := _known(class_name)) is None:
        return None
    with_slopes = ".bias" if activation == "prelu" else ".weight"  # a PReLU has a weight too
    hidden = [name for name in names if name.endswith(with_slopes)][:-1]
    each = ["relu" if "features_extractor." in name else activation for name in hidden]
    return each if len(set(each)) > 1 else each[:1] or [activation]
