"""Builds a described network from bare weights, an environment and a reading."""

import logging
from typing import Any

import numpy as np

from evalsvc.checkpoints.observation import scaled_observation
from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.fit import Geometry, fit
from evalsvc.checkpoints.structure.heads import (
    HeadClues,
    check_strays,
    embedding_arrays,
    head_clues,
    is_tianshou_embedding,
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
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import listed, slot, words
from evalsvc.checkpoints.structure.state import StateDict, online_state
from evalsvc.checkpoints.structure.wiring import PARTS, Chain, Wiring
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.agent import Weights
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Activation, Layer, Network, Shape
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")

_NORMALISERS = {"rms", "normalizer", "normaliser", "scaler"}
_OBSERVATIONS = {"obs", "ob", "observation", "observations", "state", "input"}


def build_weights(tree: dict[str, Any], env: EnvInfo, reading: Reading) -> tuple[Weights, int]:
    """The weights, and how many parameters the file gives them."""
    state = online_state(tree, reading)
    parts, modules = find_parts(state), Modules(state)
    check_strays(parts)
    _check_no_normaliser(state, reading)
    clues = head_clues(state, parts, reading)
    modules.check(distributional=clues.kind == "categorical")
    observation, actions = scaled_observation(env, reading), len(env.action_names)
    if _needs_transposing(observation.shape, parts.layers, reading):
        observation = observation.model_copy(update={"channels_last": True})
    geometry = Geometry(reading, modules)
    wiring = fit(parts.layers, observation.network_shape, actions, geometry, clues, state.ordered)
    head = make_head(clues, wiring.q_stream[-1].units // actions, reading)
    activations = _activations(wiring, clues, reading, modules)

    arrays = embedding_arrays(clues.embedding, reading) if clues.embedding else {}
    described: dict[str, Any] = {}
    for part in PARTS:
        chain, layers = getattr(wiring, part), list[Layer]()
        for index, found in enumerate(chain):
            before = (() if part == "torso" else wiring.torso) + chain[:index]
            own = _own_arrays(found)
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


def _check_no_normaliser(state: StateDict, reading: Reading) -> None:
    if reading.scaling or reading.offset or reading.divisor:
        return
    for name in state.outside:
        seen = words(name)
        statistics = seen & {"mean", "std", "var"} and not seen & {"running", "q", "ret", "reward"}
        if statistics and seen & (_NORMALISERS | _OBSERVATIONS):
            raise BadInput(
                f"it stores {name:.80}, so observations may have been normalised. Give offset "
                'and divisor in a spec, or scaling = "standard" if they were not.'
            )


def _own_arrays(found: FoundLayer) -> dict[str, Array]:
    zeros = np.zeros(found.units)
    absent = {"bias": zeros} | ({"bias_sigma": zeros} if "weight_sigma" in found.arrays else {})
    return {key: as_float32(found.name, array) for key, array in (absent | found.arrays).items()}


def _action_major(array: Array, actions: int) -> Array:
    rows = np.arange(len(array)).reshape(-1, actions).T.ravel()
    return array[rows]


def _activations(
    wiring: Wiring, clues: HeadClues, reading: Reading, modules: Modules
) -> dict[FoundLayer, Activation]:
    hidden = wiring.torso + wiring.value_stream[:-1] + wiring.q_stream[:-1]
    stated, usual = reading.activation or (), modules.usual_activation()
    if len(stated) not in (0, 1, len(hidden)):
        raise BadInput(
            f"activation lists {len(stated)} names. Give one, or one for each of "
            f"{', '.join(layer.name for layer in hidden)}."
        )
    chosen: dict[FoundLayer, Activation] = {}
    for index, layer in enumerate(hidden):
        found = stated[index % len(stated)] if stated else modules.activation_after(layer) or usual
        if found is None:
            raise BadInput(
                f"it does not show which activation follows {layer.name}. In a spec, list the "
                f"activation after each of {', '.join(layer.name for layer in hidden)}."
            )
        chosen[layer] = found
    if wiring.torso and reading.feature_activation:
        chosen[wiring.torso[-1]] = reading.feature_activation
    elif (
        len(stated) < 2
        and clues.embedding
        and _features_are_linear(wiring, clues.embedding, modules)
    ):
        chosen[wiring.torso[-1]] = "none"
    if len(stated) < 2:
        _warn_of_bare_layers(
            chosen, wiring.torso[-1:] if reading.feature_activation else (), modules
        )
    for last in (*wiring.value_stream[-1:], wiring.q_stream[-1]):
        chosen[last] = modules.activation_after(last) or "none"
        if (
            chosen[last] == "none"
            and clues.kind == "scalar"
            and modules.ends_its_sequential(last) is False
        ):
            log.warning(
                "A module with no weights follows %s; it is read as an Identity.", last.name
            )
    return chosen


def _warn_of_bare_layers(
    chosen: dict[FoundLayer, Activation], settled: Chain, modules: Modules
) -> None:
    """`forward` may or may not call an activation where a Sequential holds none."""
    hidden = tuple(chosen)
    for layer in hidden:
        assumed = chosen[layer] != "none" and layer not in settled
        if assumed and modules.lacks_activation_module(layer, hidden):
            log.warning(
                "No activation module follows %s; it is read with %s. If it has none, list "
                'activation in a spec for %s, with "none" in its place.',
                layer.name,
                chosen[layer],
                listed([x.name for x in hidden], 12),
            )


def _features_are_linear(wiring: Wiring, embedding: FoundLayer, modules: Modules) -> bool:
    """Tianshou's feature net ends in a bare linear layer if it was given an output size."""
    if not is_tianshou_embedding(embedding) or not wiring.torso or wiring.torso[-1].is_conv:
        return False
    ends = modules.ends_its_sequential(wiring.torso[-1])
    if ends is None:
        raise Undecided(
            f"nothing shows whether an activation follows {wiring.torso[-1].name}. In a spec, set "
            'feature_activation = "none", as in Tianshou\'s examples, or "relu".',
            either("feature_activation", "none", "relu"),
        )
    return ends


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
