"""Fits a network to an observation of several parts, or to states that do not start at 0."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from evalsvc.checkpoints.contents import StatedPart
from evalsvc.checkpoints.reading import Undecided
from evalsvc.checkpoints.structure.layers import as_float32, check_network
from evalsvc.envs.spaces import mask_part
from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Layer, Observation, Part, encoder_name
from evalsvc.system.errors import BadInput

type Fit = Callable[[EnvInfo], tuple[Weights, int]]
_NATURE_STRIDES = {"cnn.0": 4, "cnn.2": 2, "cnn.4": 1, "linear.0": 1}
_ENCODER = re.compile(
    r"(?P<owner>.*)features_extractor\.extractors\.(?P<key>.+)\.(?P<name>(cnn|linear)\.\d\.\w+)"
)


def first_that_fits[Fitted](env: EnvInfo, fit: Callable[[EnvInfo], Fitted]) -> Fitted:
    """Each way to see the observation has another width, so the weights decide."""
    errors = []
    for observation in _ways_to_see(env):
        try:
            return fit(replace(env, observation=observation))
        except Undecided:
            raise
        except BadInput as error:
            errors.append(error)
    raise errors[0]


def _ways_to_see(env: EnvInfo) -> Iterator[Observation]:
    yield (observation := env.observation)
    if observation.one_hot and observation.first > 0:  # a table with unused rows below the start
        rows = observation.first + observation.one_hot
        yield observation.model_copy(update={"one_hot": rows, "first": 0})
    if (mask := mask_part(observation, len(env.action_names))) and len(observation.parts) > 1:
        others = tuple(part for part in observation.parts if part is not mask)
        yield observation.model_copy(update={"parts": others})


def split_sb3_dict(
    policy: dict[str, Any], space: dict[str, Any], scales_pixels: bool
) -> tuple[dict[str, Any], dict[str, StatedPart]]:
    """A `MultiInputPolicy` without its images' convolutions, and what it does with each key."""
    rest, encoders = {}, dict[str, dict[str, Any]]()
    for name, array in policy.items():
        if not (found := _ENCODER.fullmatch(name)):
            rest[name] = array
        elif "target" not in found["owner"]:
            kept = encoders.setdefault(found["key"], {}).setdefault(found["name"], array)
            if kept.shape != array.shape or (kept != array).any():
                raise BadInput(
                    "its actor and its critic each have their own convolutions for a Dict's "
                    "images. Give the actor with --model MODULE:FACTORY."
                )
    parts = {}
    for key, one in space["spaces"].items():
        scaling = {"divisor": (255.0,)} if key in encoders and scales_pixels else {}
        parts[key] = StatedPart(tuple(one.get("_shape") or ()), encoders.get(key, {}), scaling)
    return rest, parts


def with_stated_parts(env: EnvInfo, stated: dict[str, StatedPart], fit: Fit) -> tuple[Weights, int]:
    """`fit` is given the parts' features as a plain vector, in the file's order of keys."""
    found = {part.name: part for part in env.observation.parts}
    if found.keys() != stated.keys():
        given = f"one with {', '.join(found)}" if found else "one array"
        raise BadInput(
            f"it takes a Dict observation with {', '.join(stated)}, but the environment gives "
            f"{given}. Name the environment as it was in training, with no flattening."
        )
    parts = tuple(_as_stated(found[key], one) for key, one in stated.items())
    observation = env.observation.model_copy(update={"parts": parts})
    plain = Observation(shape=observation.network_shape, dtype="float32")
    weights, parameters = fit(replace(env, observation=plain))
    scaling = weights.network.observation.model_dump(include={"offset", "divisor", "clip"})
    whole = {"observation": observation.model_copy(update=scaling)}
    network, arrays = weights.network.model_copy(update=whole), dict(weights.arrays)
    for number, one in enumerate(stated.values()):
        for index, layer in enumerate(_NATURE_STRIDES if one.encoder else ()):
            for kind in ("weight", "bias"):
                array = as_float32(layer, one.encoder[f"{layer}.{kind}"])
                arrays[f"{encoder_name(number)}.{index}.{kind}"] = array
                parameters += array.size
    check_network(network)
    if network.weight_shapes() != {name: array.shape for name, array in arrays.items()}:
        raise BadInput("its convolutions do not fit the environment's images. Check --env.")
    return Weights(network, arrays), parameters


def _as_stated(part: Part, stated: StatedPart) -> Part:
    shape = part.seen.shape
    transposed = bool(stated.encoder) and shape != stated.shape
    if ((*shape[-1:], *shape[:-1]) if transposed else shape) != stated.shape:
        raise BadInput(
            f"its {part.name} has shape {list(stated.shape)}, but the environment's has "
            f"{list(shape)}. Check --env and --env-kwarg."
        )
    layers = []
    for name, stride in _NATURE_STRIDES.items() if stated.encoder else ():
        units, _, *kernel = stated.encoder[f"{name}.weight"].shape
        sizes = {"units": units, "kernel": kernel or None, "stride": stride}
        layers.append(Layer(activation="relu", **sizes))
    scaled = part.scaled(channels_last=transposed, **stated.scaling)
    return scaled.model_copy(update={"layers": tuple(layers)})
