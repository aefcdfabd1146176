"""Builds a described network from bare weights, an environment and a reading."""

from typing import Any

import numpy as np

from evalsvc.checkpoints.observation import scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.activations import find_activations
from evalsvc.checkpoints.structure.fit import Geometry, fit
from evalsvc.checkpoints.structure.heads import (
    embedding_arrays,
    head_clues,
    make_head,
)
from evalsvc.checkpoints.structure.layers import (
    USE_MODEL,
    FoundLayer,
    as_float32,
    check_network,
    check_parameters,
    find_parts,
)
from evalsvc.checkpoints.structure.lookup import transpose_lookup
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import slot
from evalsvc.checkpoints.structure.state import online_state
from evalsvc.checkpoints.structure.unexplained import check_scalers, check_strays, check_weightless
from evalsvc.checkpoints.structure.wiring import PARTS
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Layer, Network, Shape
from evalsvc.system.errors import BadInput


def build_weights(tree: dict[str, Any], env: EnvInfo, reading: Reading) -> tuple[Weights, int]:
    """The weights, and how many parameters the file gives them."""
    state = online_state(tree, reading)
    parts, modules = find_parts(state), Modules(state)
    check_strays(parts.strays)
    check_scalers(state, env.observation.shape, reading)
    transpose_lookup(parts.layers, env.observation.one_hot, reading, modules)
    clues = head_clues(state, parts, reading)
    check_weightless(state, reading, scalar=clues.kind == "scalar")
    modules.check(distributional=clues.kind == "categorical")
    observation, actions = scaled_observation(env, reading), len(env.action_names)
    if _needs_transposing(observation.shape, parts.layers, reading):
        observation = observation.model_copy(update={"channels_last": True})
    geometry = Geometry(reading, modules)
    wiring = fit(parts.layers, observation.network_shape, actions, geometry, clues, state.ordered)
    head = make_head(clues, wiring.q_stream[-1].units // actions, reading)
    activations = find_activations(wiring, clues, reading, modules)

    arrays = embedding_arrays(clues.embedding, reading) if clues.embedding else {}
    described: dict[str, Any] = {}
    for part in PARTS:
        chain, layers = getattr(wiring, part), list[Layer]()
        for index, found in enumerate(chain):
            before = (() if part == "torso" else wiring.torso) + chain[:index]
            own = _own_arrays(found)
            if reading.flatten == "hwc" and not found.is_conv and before and before[-1].is_conv:
                own = _channels_first(own, before[-1].units)
            if found is wiring.q_stream[-1] and reading.order == "quantile_major":
                own = {key: _action_major(array, actions) for key, array in own.items()}
            layer = geometry.layer(found, before).model_copy(
                update={"activation": activations[found], "noisy": "weight_sigma" in own}
            )
            for block, block_arrays in _with_norm(found, layer, own, geometry):
                arrays |= {f"{part}.{len(layers)}.{key}": x for key, x in block_arrays.items()}
                layers.append(block)
        described[part] = tuple(layers)
    network = Network(
        observation=observation,
        actions=actions,
        centring=reading.centring or "mean",
        head=head,
        **described,
    )
    check_network(network)
    if network.weight_shapes() != {name: array.shape for name, array in arrays.items()}:
        raise BadInput(
            f"its norms are not batch norms or layer norms of whole layers; {USE_MODEL}."
        )
    return Weights(network, arrays), parts.parameters


def _needs_transposing(shape: Shape, layers: list[FoundLayer], reading: Reading) -> bool:
    """Whether the environment gives [H, W, C] to a network that takes [C, H, W]."""
    wants_planes = reading.layout == "nchw" or any(layer.is_conv for layer in layers)
    return wants_planes and len(shape) == 3 and shape[2] < shape[0]


def _own_arrays(found: FoundLayer) -> dict[str, Array]:
    zeros = np.zeros(found.units)
    absent = {"bias": zeros} | ({"bias_sigma": zeros} if "weight_sigma" in found.arrays else {})
    return {key: as_float32(found.name, array) for key, array in (absent | found.arrays).items()}


def _channels_first(arrays: dict[str, Array], channels: int) -> dict[str, Array]:
    """A dense layer that took [H, W, C] flattened, as in Keras and Flax, made to take [C, H, W]."""
    columns = np.arange(arrays["weight"].shape[1]).reshape(-1, channels).T.ravel()
    return {key: x.take(columns, axis=1) if x.ndim == 2 else x for key, x in arrays.items()}


def _action_major(array: Array, actions: int) -> Array:
    rows = np.arange(len(array)).reshape(-1, actions).T.ravel()
    return array[rows]


def _with_norm(
    found: FoundLayer, layer: Layer, arrays: dict[str, Array], geometry: Geometry
) -> list[tuple[Layer, dict[str, Array]]]:
    """The layer with its norm; a norm after the activation gets an identity layer of its own."""
    norm = found.norm
    if norm is None:
        return [(layer, arrays)]
    given = {"weight": np.ones(norm.shape), "bias": np.zeros(norm.shape)} | norm.arrays
    scales = {f"norm.{key}": as_float32(norm.name, array) for key, array in given.items()}
    kind = "batch" if "running_mean" in given else "layer"
    if kind == "batch" and scales["norm.running_var"].min() < 0:
        raise ValueError(f"{norm.name} has a negative variance")
    if not _norm_follows_activation(found, norm, geometry):
        return [(layer.model_copy(update={"norm": kind}), arrays | scales)]
    check_parameters(found.units**2)
    kernel = (1, 1) if found.is_conv else ()
    identity = Layer(units=found.units, activation="none", kernel=kernel or None, norm=kind)
    weight = np.eye(found.units, dtype=np.float32).reshape(found.units, found.units, *kernel)
    bias = np.zeros(found.units, np.float32)
    return [(layer, arrays), (identity, {"weight": weight, "bias": bias} | scales)]


def _norm_follows_activation(found: FoundLayer, norm: FoundLayer, geometry: Geometry) -> bool:
    if geometry.reading.norm_position:
        return geometry.reading.norm_position == "after"
    if (shown := geometry.modules.activation_precedes_norm(found)) is not None:
        return shown
    places = slot(found.name), slot(norm.name)
    if places[0] and places[1] and places[0][0] == places[1][0] and places[1][1] - places[0][1] > 1:
        raise Undecided(
            f"a module with no weights lies between {found.name} and its norm, {norm.name}. In a "
            'spec, set norm_position = "after" if that is the activation, else "before".',
            either("norm_position", "before", "after"),
        )
    return False
