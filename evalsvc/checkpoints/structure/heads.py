"""Works out what a network's outputs mean: one Q an action, a distribution, or a policy."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.layers import USE_MODEL, FoundLayer, FoundLayers, as_float32
from evalsvc.checkpoints.structure.names import listed, words
from evalsvc.checkpoints.structure.state import StateDict
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.network import Head, HeadKind, midpoints
from evalsvc.system.errors import BadInput

IMPLICIT_QUANTILES = 32
CONTINUOUS = "its actions are continuous. evalsvc evaluates agents with discrete actions only."
_SUPPORT = {"support", "supports", "atoms", "z"}
_TAUS = {"tau", "taus", "quantiles", "density"}
_ACTOR_CRITIC = {"actor", "critic", "pi"}
_EMBEDDING = {"cos", "cosine", "cosines", "tau", "taus", "embed", "embedding"}


@dataclass(frozen=True, slots=True)
class HeadClues:
    """What the file and the spec say of the head, before the wiring is known."""

    kind: Literal[HeadKind, "policy"]
    levels: tuple[float, ...] = ()
    """A stored support, or stored taus."""
    embedding: FoundLayer | None = None

    def allows(self, width: int) -> bool:
        """Whether each action can have `width` outputs."""
        if self.kind in ("scalar", "implicit", "policy"):
            return width == 1
        return width == len(self.levels) if self.levels else width > 1


def head_clues(state: StateDict, parts: FoundLayers, reading: Reading, actions: int) -> HeadClues:
    if _is_policy(parts.layers, reading, actions):
        return HeadClues("policy")
    support = _levels(parts.strays | state.outside, _SUPPORT)
    support = support or _configured_support(state, parts.layers, reading, actions)
    taus = _levels(parts.strays | state.outside, _TAUS)
    if taus and not 0 <= taus[0] <= taus[-1] <= 1:
        taus = ()
    if taus[:1] == (0,) and taus[-1] == 1:  # the edges between quantiles
        taus = midpoints(len(taus) - 1)
    embedding = _embedding(parts.layers, reading)
    ranged = reading.v_min is not None or reading.v_max is not None
    shown: HeadKind | None = (
        "implicit" if embedding else "categorical" if support else "quantile" if taus else None
    )
    kind = reading.head or shown or ("categorical" if ranged else "scalar")
    if shown not in (None, kind):
        raise BadInput(f'its arrays show a {shown} head. Remove head = "{kind}" from the spec.')
    if ranged and kind != "categorical":
        raise BadInput(f"v_min and v_max go with a categorical head, not a {kind} one.")
    if kind == "implicit" and not embedding:
        raise BadInput('an implicit head embeds tau in one layer. Name it: embedding = "NAME".')
    return HeadClues(kind, () if embedding else support or taus, embedding)


def check_discrete(state: StateDict) -> None:
    for name in state.arrays:
        if (own := words(name)) & {"logstd", "logsigma"} or {"log", "std"} <= own:
            raise BadInput(f"{name:.80} is a Gaussian policy's, so {CONTINUOUS}")


def _is_policy(layers: list[FoundLayer], reading: Reading, actions: int) -> bool:
    """Shapes cannot tell an actor and its critic from dueling streams, so names must."""
    if reading.head:
        return reading.head == "policy"
    critics = [layer for layer in layers if layer.units == 1]
    named = any(words(layer.name) & _ACTOR_CRITIC for layer in layers) or any(
        layer.units == actions and "policy" in words(layer.name) - words(critic.name)
        for layer in layers
        for critic in critics
    )
    if named and (reading.q_stream or not critics):
        raise Undecided(
            "its layers are named like an actor's, whose outputs are logits and not Q. In a spec, "
            'set head = "policy" if so, or head = "scalar" for a Q-network.',
            either("head", "policy", "scalar"),
        )
    return named


def _configured_support(
    state: StateDict, layers: list[FoundLayer], reading: Reading, actions: int
) -> tuple[float, ...]:
    """From v_min, v_max and the number of atoms, where they were saved as settings."""
    if reading.head not in (None, "categorical") or (reading.v_min, reading.v_max) != (None, None):
        return ()
    scalars = {name: x.item() for name, x in (state.arrays | state.outside).items() if x.size == 1}
    found: dict[str, set[float]] = {"vmin": set(), "vmax": set(), "atom": set()}
    for name, value in (state.settings | scalars).items():
        key = name.rpartition(".")[2].lower().replace("_", "")
        if re.search("quantile|qr", f"{key} {value}".lower()) and value:
            return ()  # one config may serve several heads
        for wanted, values in found.items():
            if re.fullmatch(f"(n|num|nb)?{wanted}(s|size)?", key) and type(value) in (int, float):
                values.add(value)
    if any(len(values) != 1 for values in found.values()):
        return ()
    [low], [high], [atoms] = found.values()
    fits = low < high and atoms > 1 and any(layer.units == actions * atoms for layer in layers)
    has_scalar_end = any(layer.units == actions for layer in layers)
    return tuple(np.linspace(low, high, int(atoms)).tolist()) if fits and not has_scalar_end else ()


def make_head(clues: HeadClues, width: int, reading: Reading) -> Head:
    if reading.reward_scale and clues.kind != "policy":
        raise BadInput("reward_scale is for a critic, and this gives Q. Remove it from the spec.")
    if reading.value_rescaling and clues.kind != "scalar":
        raise BadInput(f"value_rescaling goes with a scalar head, not a {clues.kind} one.")
    if clues.kind == "policy":
        return Head(kind="policy", reward_scale=reading.reward_scale or 1.0)
    if clues.embedding:
        taus = reading.taus or midpoints(reading.quantiles or IMPLICIT_QUANTILES)
        return Head(kind="implicit", taus=taus, cosines=clues.embedding.shape[1])
    if clues.kind == "scalar":
        return Head(value_rescaling=reading.value_rescaling or None)
    if clues.kind == "quantile":
        even = not clues.levels or np.allclose(clues.levels, midpoints(width), atol=1e-6)
        return Head(kind="quantile", taus=midpoints(width) if even else clues.levels)
    ends = (reading.v_min, reading.v_max)
    if clues.levels:
        stored = (clues.levels[0], clues.levels[-1])
        if any(x is not None and not np.isclose(x, y) for x, y in zip(ends, stored, strict=True)):
            raise BadInput(
                f"it stores a support from {stored[0]:g} to {stored[1]:g}. "
                "Remove v_min and v_max from the spec."
            )
        return Head(kind="categorical", support=clues.levels)
    if ends[0] is None or ends[1] is None:
        raise Undecided(
            f"it does not store where its {width} atoms lie. In a spec, set v_min and v_max.",
            [] if any(end is not None for end in ends) else [{"v_min": -10.0, "v_max": 10.0}],
        )
    return Head(kind="categorical", support=tuple(np.linspace(ends[0], ends[1], width).tolist()))


def is_levels(name: str, array: Array) -> bool:
    """Whether it is a distributional head's support or taus."""
    return bool(_levels({name: array}, _SUPPORT | _TAUS))


def _levels(arrays: dict[str, Array], names: set[str]) -> tuple[float, ...]:
    """The first rising vector that has one of these names."""
    for name, array in arrays.items():
        is_vector = array.ndim and 1 < array.size == max(array.shape) <= 10_000
        if is_vector and words(name.rpartition(".")[2]) & names:
            levels = as_float32(name, array.astype(np.float64)).ravel()
            if (levels[1:] > levels[:-1]).all():
                return tuple(levels.tolist())
    return ()


def _embedding(layers: list[FoundLayer], reading: Reading) -> FoundLayer | None:
    """IQN's cosine layer is often square, and then only its name tells it from a hidden layer."""
    dense = [layer for layer in layers if not (layer.is_conv or layer.cell)]
    if reading.embedding is not None:
        named = [layer for layer in dense if layer.name == reading.embedding]
        if not named:
            raise BadInput(f"embedding must be one of {listed([layer.name for layer in dense])}.")
        return named[0]
    if reading.head not in (None, "implicit"):
        return None
    # The embedding multiplies another layer's output, which an input layer called `embed` cannot.
    widths = [layer.units for layer in dense]
    has_convs = any(layer.is_conv for layer in layers)
    named = [
        layer
        for layer in dense
        if (words(layer.name) & _EMBEDDING or re.search(r"\bphi(\.0)?$", layer.name))
        and not (layer is layers[0] or layer.is_lookup)
        and (has_convs or widths.count(layer.units) > 1)
    ]
    return named[0] if len(named) == 1 else None


def embedding_arrays(embedding: FoundLayer, reading: Reading) -> dict[str, Array]:
    """Its weights for cosines that count from 1."""
    first = reading.first_cosine
    if first is None and not is_tianshou_embedding(embedding):
        raise Undecided(
            f"{embedding.name} looks like IQN's embedding of cos(pi * i * tau), and weights cannot "
            'tell where i starts. Set first_cosine = 0 or 1, or head = "scalar" if it is not IQN.',
            [*either("first_cosine", 1, 0), *either("head", "scalar")],
        )
    if embedding.norm or "weight_sigma" in embedding.arrays:
        raise BadInput(f"its embedding of tau is noisy or normalised; {USE_MODEL}.")
    weight = as_float32(embedding.name, embedding.arrays["weight"])
    bias = as_float32(embedding.name, embedding.arrays.get("bias", np.zeros(embedding.units)))
    if first == 0:  # cos(0) is 1, so that column is a bias
        bias, weight = bias + weight[:, 0], np.pad(weight[:, 1:], ((0, 0), (0, 1)))
    return {"embedding.weight": weight, "embedding.bias": bias}


def is_tianshou_embedding(embedding: FoundLayer | None) -> bool:
    return embedding is not None and embedding.name.endswith("embed_model.net.0")
