"""Builds a described network from bare weights, an environment and a reading."""

import math
from typing import Any

import numpy as np

from evalsvc.checkpoints.observation import scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.activations import find_activations, output_is_unknown
from evalsvc.checkpoints.structure.cells import with_previous
from evalsvc.checkpoints.structure.fit import Geometry, fit
from evalsvc.checkpoints.structure.heads import (
    check_discrete,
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
from evalsvc.checkpoints.structure.residual import mark_impala
from evalsvc.checkpoints.structure.slopes import place_slopes, take_slopes
from evalsvc.checkpoints.structure.state import online_state
from evalsvc.checkpoints.structure.unexplained import check_scalers, check_strays, check_weightless
from evalsvc.checkpoints.structure.wiring import PARTS
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import NORM_EPSILON, Layer, Network, Shape
from evalsvc.system.errors import BadInput


def build_weights(
    tree: dict[str, Any], env: EnvInfo, reading: Reading, library: str | None = None
) -> tuple[Weights, int]:
    """The weights, and how many parameters the file gives them."""
    state, actions = online_state(tree, reading), len(env.action_names)
    check_discrete(state)
    parts, modules = find_parts(state), Modules(state)
    slopes = take_slopes(parts, reading, modules)
    check_strays(parts.strays)
    check_scalers(state, env.observation.shape, reading)
    transpose_lookup(parts.layers, env.observation.one_hot, reading, modules)
    clues = head_clues(state, parts, reading, actions)
    pools = mark_impala(parts.layers, reading) or bool(reading.pool)
    check_weightless(state, reading, scalar=clues.kind == "scalar", pools=pools)
    modules.check(softmax=clues.kind in ("categorical", "policy"), pools=pools)
    observation = scaled_observation(env, reading)
    if _needs_transposing(observation.shape, parts.layers, reading):
        observation = observation.model_copy(update={"channels_last": True})
    geometry = Geometry(reading, modules, actions)
    wiring = fit(parts.layers, observation.network_shape, geometry, clues, state.ordered)
    head = make_head(clues, wiring.q_stream[-1].units // actions, reading)
    place_slopes(slopes, parts.layers, wiring.hidden)
    activations = find_activations(wiring, clues, reading, modules, library)

    arrays = embedding_arrays(clues.embedding, reading) if clues.embedding else {}
    described: dict[str, Any] = {}
    for part in PARTS:
        chain, layers = getattr(wiring, part), list[Layer]()
        for index, found in enumerate(chain):
            before = (() if part == "torso" else wiring.torso) + chain[:index]
            own = _own_arrays(found)
            width = math.prod(geometry.after(observation.network_shape, before))
            changes: dict[str, Any] = {
                "activation": activations[found],
                "noisy": "weight_sigma" in own,
            }
            if found.cell and (extra := found.shape[1] - width):
                own["weight"] = with_previous(found.name, own["weight"], extra, actions, reading)
                changes |= {
                    "takes_previous": True,
                    "previous_reward": reading.previous_reward or "raw",
                }
            if reading.flatten == "hwc" and not found.is_conv and before and before[-1].is_conv:
                own = _channels_first(own, before[-1].units)
            if found is wiring.q_stream[-1] and reading.order == "quantile_major":
                own = {key: _action_major(array, actions) for key, array in own.items()}
            layer = geometry.layer(found, before).model_copy(update=changes)
            if reading.pool and layer.pool and (found.norm or not _rises(layer, own)):
                raise BadInput(f"{found.name}'s pool could come at several places; {USE_MODEL}.")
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
    unknown = clues.kind == "scalar" and output_is_unknown(wiring.q_stream[-1], reading, modules)
    parameters = parts.parameters + sum(x.size for x in slopes.values())
    return Weights(network, arrays, unknown), parameters


def _rises(layer: Layer, arrays: dict[str, Array]) -> bool:
    """Then a max pool gives the same before the activation as after it."""
    return layer.activation not in ("gelu", "silu") and np.min(arrays.get("slope", 0)) >= 0


def _needs_transposing(shape: Shape, layers: list[FoundLayer], reading: Reading) -> bool:
    """Whether the environment gives [H, W, C] to a network that takes [C, H, W]."""
    wants_planes = reading.layout == "nchw" or any(layer.is_conv for layer in layers)
    return wants_planes and len(shape) == 3 and shape[2] < shape[0]


def _own_arrays(found: FoundLayer) -> dict[str, Array]:
    weights = [key for key in found.arrays if key.startswith("weight")]
    absent = {key.replace("weight", "bias"): np.zeros(found.shape[0]) for key in weights}
    if found.slope is not None:
        absent["slope"] = np.broadcast_to(found.slope, found.units)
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
    across = found.is_conv and geometry.reading.flatten == "hwc" and len(norm.shape) == 1
    kind = "batch" if "running_mean" in given else "channel" if across else "layer"
    epsilon, gain = geometry.reading.norm_epsilon or NORM_EPSILON, np.float32(1)
    if kind != "batch":  # scaling a layer norm's input has the effect of another epsilon
        gain = np.float32(math.sqrt(NORM_EPSILON / epsilon))
    elif scales["norm.running_var"].min() < 0:
        raise ValueError(f"{norm.name} has a negative variance")
    else:
        scales["norm.running_var"] += epsilon - NORM_EPSILON
    if not (_norm_follows_activation(found, norm, geometry) or (found.cell and gain != 1)):
        scaled = {key: x if key == "slope" else x * gain for key, x in arrays.items()}
        return [(layer.model_copy(update={"norm": kind}), scaled | scales)]
    check_parameters(found.units**2)
    kernel = (1, 1) if found.is_conv else ()
    identity = Layer(units=found.units, activation="none", kernel=kernel or None, norm=kind)
    weight = np.eye(found.units, dtype=np.float32).reshape(found.units, found.units, *kernel)
    bias = np.zeros(found.units, np.float32)
    return [(layer, arrays), (identity, {"weight": weight * gain, "bias": bias} | scales)]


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
