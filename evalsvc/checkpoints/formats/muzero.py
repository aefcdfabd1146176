"""Reads what muzero-general saves: its fully connected network, or its residual one.

The names of the weights say how they are wired. The game's settings are not in the file.
"""

import math
import re
from typing import Any

import numpy as np
from pydantic import ValidationError

from evalsvc.checkpoints.contents import Contents, count
from evalsvc.checkpoints.limits import MAX_LAYERS
from evalsvc.checkpoints.observation import is_image, scaled_observation
from evalsvc.checkpoints.reading import SCALING_KEYS, Reading, Undecided, either
from evalsvc.checkpoints.structure.layers import as_float32, check_network
from evalsvc.checkpoints.structure.names import listed
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.muzero import PARTS, MuZeroLayer, MuZeroNetwork, MuZeroWeights
from evalsvc.spec.network import Observation, Shape
from evalsvc.spec.search import DEFAULT_SIMULATIONS
from evalsvc.spec.signature import Arrays
from evalsvc.system.errors import BadInput

MUZERO_GENERAL = "muzero-general"
_DENSE_PARTS = {
    "representation": "representation_network",
    "dynamics": "dynamics_encoded_state_network",
    "reward": "dynamics_reward_network",
    "policy": "prediction_policy_network",
    "value": "prediction_value_network",
}
_RESIDUAL_MARK = "dynamics_network.conv1x1_reward.weight"
_DOWNSAMPLE = "representation_network.downsample_net"
_NORM_ARRAYS = ("weight", "bias", "running_mean", "running_var")
_SAME_ENV = (
    "Give the environment that it was trained on with --env. If its game file changed the "
    "observations, do the same in a function of your own, and name it with --env-factory."
)


def is_muzero_general(tree: dict[str, Any]) -> bool:
    names = _state(tree)
    return "dynamics_encoded_state_network.0.weight" in names or _RESIDUAL_MARK in names


def read_muzero_general(tree: dict[str, Any]) -> Contents:
    return Contents(
        format=MUZERO_GENERAL,
        body=_state(tree),
        describes_itself=True,
        stated=Reading(activation=("elu",), simulations=DEFAULT_SIMULATIONS),
        algorithm="muzero",
        step=count(tree.get("num_played_steps")),
    )


def muzero_weights(state: Arrays, env: EnvInfo, reading: Reading) -> MuZeroWeights:
    observation, actions = scaled_observation(env, reading), len(env.action_names)
    if is_image(observation) and not reading.stated().keys() & SCALING_KEYS:
        raise Undecided(
            'it does not say how it scaled its pixels. In a spec, set scaling = "standard" for '
            'pixels / 255, as muzero-general\'s Atari games have it, or scaling = "none".',
            either("scaling", "standard", "none"),
        )
    found = _Wiring(state)
    try:
        found.residual_network(observation) if _RESIDUAL_MARK in state else found.dense_network()
    except KeyError as missing:
        raise _changed(f"it lacks {missing.args[0]}") from None
    if found.unused:
        raise _changed(f"it also has {listed(list(found.unused))}")
    if (own := found.parts["policy"][-1].units) != actions:
        raise BadInput(f"it has {own} actions, but {reading.env} has {actions}. Check --env.")
    _check_input(found.arrays["representation.0.weight"].shape, observation, reading)
    try:
        network = MuZeroNetwork(
            observation=observation,
            actions=actions,
            search_rule="puct",
            reward_scale=reading.reward_scale or 1,
            **{part: tuple(layers) for part, layers in found.parts.items()},
        )
    except ValidationError as error:
        raise _changed(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    check_network(network)
    for name, shape in network.weight_shapes().items():
        if (actual := found.arrays[name].shape) != shape:
            raise BadInput(
                f"its {name} has shape {list(actual)}, where {reading.env}'s observations of "
                f"shape {list(observation.shape)} need {list(shape)}. {_SAME_ENV}"
            )
    return MuZeroWeights(network, found.arrays)


def _state(tree: dict[str, Any]) -> Arrays:
    """Of `model.checkpoint`, or of the weights alone; without the names that wrappers add."""
    weights = tree["weights"] if isinstance(tree.get("weights"), dict) else tree
    return {
        re.sub(r"\b(module|_orig_mod)\.", "", name): array
        for name, array in weights.items()
        if isinstance(name, str)
        and isinstance(array, np.ndarray)
        and not name.endswith("num_batches_tracked")
    }


def _changed(how: str) -> BadInput:
    return BadInput(
        f"it is like a muzero-general network, but {how}. evalsvc reads that project's own fully "
        "connected and residual networks for discrete actions, and no changed copy of them."
    )


def _check_input(first: Shape, observation: Observation, reading: Reading) -> None:
    shape = (1, 1, *observation.network_shape)[-3:]
    plane = 1 if len(first) == 4 else math.prod(shape[1:])
    stacked, rest = divmod(first[1] - shape[0] * plane, (shape[0] + 1) * plane)
    if stacked > 0 and not rest:
        raise BadInput(
            f"its input is wider than {reading.env}'s observations. Check --env. If it was "
            f"trained with stacked_observations = {stacked}, stack them and their actions in a "
            "wrapper as muzero-general does, and name it with --env-factory MODULE:FACTORY."
        )


class _Wiring:
    """Takes the file's arrays layer by layer, and names them as our network does."""

    def __init__(self, state: Arrays) -> None:
        self.unused, self.arrays = dict(state), Arrays()
        self.parts: dict[str, list[MuZeroLayer]] = {part: [] for part in PARTS}

    def dense_network(self) -> None:
        for part, module in _DENSE_PARTS.items():
            self._mlp(part, module)

    def residual_network(self, observation: Observation) -> None:
        part, module = "representation", "representation_network"
        if f"{_DOWNSAMPLE}.conv1.weight" in self.unused:
            for number in (1, 2, 3):
                if number < 3:
                    self._layer(part, f"{_DOWNSAMPLE}.conv{number}", stride=2, padding=1)
                self._blocks(part, f"{_DOWNSAMPLE}.resblocks{number}")
                if number > 1:
                    self._end_in_average("half")
        elif f"{_DOWNSAMPLE}.features.0.weight" in self.unused:
            for index, stride in ((0, 4), (3, 1)):
                name = f"{_DOWNSAMPLE}.features.{index}"
                self._layer(part, name, "relu", stride=stride, padding=2, pool=(3, 2, 0))
            sides = (1, *observation.network_shape)[-2:]
            self._end_in_average(tuple(math.ceil(side / 16) for side in sides))
        else:
            self._layer(part, f"{module}.conv", "relu", f"{module}.bn", padding=1)
        for name in (f"{module}.conv.weight", *(f"{module}.bn.{one}" for one in _NORM_ARRAYS)):
            self.unused.pop(name, None)  # saved, but never run after downsampling
        self._blocks(part, f"{module}.resblocks")
        self._layer("dynamics", "dynamics_network.conv", "relu", "dynamics_network.bn", padding=1)
        for part in ("dynamics", "prediction"):
            self._blocks(part, f"{part}_network.resblocks")
        for part, module, dense in (
            ("reward", "dynamics_network", "fc"),
            ("policy", "prediction_network", "fc_policy"),
            ("value", "prediction_network", "fc_value"),
        ):
            self._layer(part, f"{module}.conv1x1_{part}")
            self._mlp(part, f"{module}.{dense}")

    def _mlp(self, part: str, module: str) -> None:
        index = 0
        while f"{module}.{index + 2}.weight" in self.unused:
            self._layer(part, f"{module}.{index}", "elu")
            index += 2
        self._layer(part, f"{module}.{index}")

    def _blocks(self, part: str, module: str) -> None:
        index = 0
        while f"{module}.{index}.conv1.weight" in self.unused:
            for half in (1, 2):
                conv, norm = (f"{module}.{index}.{kind}{half}" for kind in ("conv", "bn"))
                self._layer(part, conv, "relu", norm, padding=1, residual=half == 2)
            index += 1

    def _layer(
        self, part: str, module: str, activation: str = "none", norm: str = "", **settings: Any
    ) -> None:
        layers = self.parts[part]
        if len(layers) == MAX_LAYERS:
            raise BadInput(f"it has over {MAX_LAYERS} layers. Check that this is the right file.")
        own = {"weight": self.unused.pop(f"{module}.weight")}
        units, _, *kernel = own["weight"].shape
        own["bias"] = self.unused.pop(f"{module}.bias", np.zeros(units))
        if norm:
            own |= {f"norm.{name}": self.unused.pop(f"{norm}.{name}") for name in _NORM_ARRAYS}
        for name, array in own.items():
            self.arrays[f"{part}.{len(layers)}.{name}"] = as_float32(f"{module}.{name}", array)
        settings |= {"units": units, "activation": activation, "kernel": kernel or None}
        layers.append(MuZeroLayer(**settings, norm="batch" if norm else None))

    def _end_in_average(self, average: str | Shape) -> None:
        layers = self.parts["representation"]
        layers[-1] = layers[-1].model_copy(update={"average": average})
