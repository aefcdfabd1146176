"""Groups a network's arrays into layers, each with its norm."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from evalsvc.checkpoints.limits import MAX_LAYER_OUTPUTS, MAX_LAYERS, MAX_PARAMETERS
from evalsvc.checkpoints.structure.cells import cell_key, cell_kind, take_cell
from evalsvc.checkpoints.structure.names import numbers, slot, words
from evalsvc.checkpoints.structure.state import StateDict, join
from evalsvc.checkpoints.tree import Array
from evalsvc.spec.muzero import MuZeroNetwork
from evalsvc.spec.network import Network
from evalsvc.system.errors import BadInput

USE_MODEL = "give your own module with --model MODULE:FACTORY"
NOISE = {"epsilon", "eps", "noise"}
_OBSERVATION = {"obs", "observation", "rms", "normalizer", "normaliser", "scaler"}
_PAIR = ("mu", "sigma")
_NORM_ARRAYS = {"weight", "bias", "running_mean", "running_var"}


@dataclass(eq=False, slots=True)
class FoundLayer:
    """A linear map, a cell or a norm, with its arrays under the names that `Network` uses."""

    name: str
    position: int
    arrays: dict[str, Array] = field(repr=False)
    norm: "FoundLayer | None" = None
    is_lookup: bool = False
    slope: Array | None = None
    """Of the PReLU that follows it."""
    stage_place: int | None = None
    """Its place in a stage of the IMPALA network."""
    is_linear: bool = False
    """The architecture puts no activation after it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.arrays["weight" if "weight" in self.arrays else "running_mean"].shape

    @property
    def units(self) -> int:
        return self.arrays["weight_hh"].shape[1] if self.cell else self.shape[0]

    @property
    def cell(self) -> str | None:
        return cell_kind(self.arrays)

    @property
    def is_conv(self) -> bool:
        return len(self.shape) == 4

    @property
    def parameters(self) -> int:
        return sum(array.size for key, array in self.arrays.items() if "running" not in key)

    def __str__(self) -> str:
        if self.is_conv:
            return f"{self.name} conv {self.shape[1]}>{self.units} {self.shape[2]}x{self.shape[3]}"
        kind = "noisy" if "weight_sigma" in self.arrays else self.cell
        return " ".join(filter(None, (self.name, kind, f"{self.shape[1]}>{self.units}")))


@dataclass(frozen=True, slots=True)
class FoundLayers:
    layers: list[FoundLayer]
    strays: dict[str, Array]
    """Arrays in the network that belong to no layer."""

    @property
    def parameters(self) -> int:
        return sum(x.parameters + (x.norm.parameters if x.norm else 0) for x in self.layers)


def check_parameters(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise BadInput(
            f"its network has {count:,} parameters, past the limit of {MAX_PARAMETERS:,}. "
            "Check that this is the right file."
        )


def check_network(network: Network | MuZeroNetwork) -> None:
    check_parameters(network.parameters)
    sizes = [math.prod(layer.output_shape(shape)) for _, layer, shape in network.layers()]
    if isinstance(network, Network) and network.head.kind == "implicit":
        sizes[0] = max(sizes[0], math.prod(network.feature_shape) * network.head.atoms)
    if len(sizes) > 2 * MAX_LAYERS or max(sizes) > MAX_LAYER_OUTPUTS:
        raise BadInput(
            f"its network has over {MAX_LAYERS} layers, or one with over {MAX_LAYER_OUTPUTS:,} "
            "outputs. Check that this is the right file."
        )


def as_float32(name: str, array: Array) -> NDArray[np.float32]:
    if array.dtype.kind in "biu":
        raise BadInput(f"{name} holds integers. Give the float weights, then use --precision.")
    with np.errstate(over="ignore", invalid="ignore"):
        floats = np.array(array, np.float32, order="C")
    if not np.isfinite(floats).all():
        raise BadInput(
            f"{name} holds NaN or infinite weights, so training had diverged. "
            "Evaluate an earlier checkpoint."
        )
    return floats


def find_parts(state: StateDict) -> FoundLayers:
    check_parameters(sum(array.size for array in state.arrays.values()))
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, array in state.arrays.items():
        owner, key = cell_key(name) or name.rpartition(".")[::2]
        outer, _, inner = owner.rpartition(".")
        # PFRL's noisy layer is a pair of linear ones. At the top, such a pair is a Gaussian head.
        if outer and inner in _PAIR and all(f"{outer}.{x}.weight" in state.arrays for x in _PAIR):
            owner, key = outer, f"{key}_{inner}"
        groups[owner][key] = array
    layers, norms, seen = [], [], set()
    strays: dict[str, Array] = {}
    for position, (name, group) in enumerate(groups.items()):
        # A layer that is both an attribute and a member of a Sequential is saved twice.
        memory = tuple((array.ctypes.data, array.shape) for array in group.values())
        if memory in seen:
            continue
        seen.add(memory)
        group.pop("num_batches_tracked", None)
        # A cell of an unknown kind must not pass for a dense layer.
        if arrays := take_cell(group) if "weight_hh" in group else _take_linear(group):
            layers.append(FoundLayer(name, position, arrays))
        elif _is_norm(group):
            norms.append(FoundLayer(name, position, group))
            continue
        strays |= {join(name, key): array for key, array in group.items()}
    if len(layers) + len(norms) > MAX_LAYERS:
        raise BadInput(f"it has over {MAX_LAYERS} layers. For a network so deep, {USE_MODEL}.")
    for layer, following in pairwise(layers):  # of one nn.LSTM or nn.GRU
        stacked = re.sub(r"l[0-9]+$", "", layer.name) == re.sub(r"l[0-9]+$", "", following.name)
        layer.is_linear = bool(layer.cell and following.cell and stacked)
    for norm in norms:
        _owner(norm, layers, state.ordered).norm = norm
    return FoundLayers(layers, strays)


def _role(key: str) -> str | None:
    """What `weight_mu`, `mu_W`, `sigma_bias`, `eps_p` and their kin are."""
    parts = words(key)
    if parts & NOISE:
        return "noise"
    kind = "weight" if parts & {"weight", "w"} else "bias" if parts & {"bias", "b"} else None
    rest = parts - {"weight", "w", "bias", "b"}
    if kind and rest <= {"mu", "mean", "u"}:
        return kind
    return f"{kind}_sigma" if kind and rest <= {"sigma", "sig", "std", "s"} else None


def _take_linear(group: dict[str, Array]) -> dict[str, Array]:
    """Removes a dense or convolutional layer's arrays from `group`, if it holds one."""
    keys = {role: key for key in group if (role := _role(key))}
    weight = group[keys["weight"]] if "weight" in keys else None
    if weight is None or weight.ndim not in (2, 4) or not weight.size:
        return {}
    if "weight_sigma" in keys:
        for key in [key for key in group if _role(key) == "noise"]:
            del group[key]
    shapes = {"weight": weight.shape, "bias": weight.shape[:1]}
    if "weight_sigma" in keys and weight.ndim == 2:
        shapes |= {"weight_sigma": weight.shape, "bias_sigma": weight.shape[:1]}
    return {
        role: group.pop(keys[role])
        for role, shape in shapes.items()
        if role in keys and group[keys[role]].shape == shape
    }


def _is_norm(group: dict[str, Array]) -> bool:
    shapes = {array.shape for array in group.values()}
    return (
        set(group) in (_NORM_ARRAYS, {"weight", "bias"}, {"running_mean", "running_var"})
        and len(shapes) == 1
        and len(shapes.pop()) in (1, 3)
    )


def _owner(norm: FoundLayer, layers: list[FoundLayer], ordered: bool) -> FoundLayer:
    """The layer whose output `norm` takes."""
    comes_first = ordered and bool(layers) and norm.position < layers[0].position
    if words(norm.name) & _OBSERVATION or (comes_first and layers[0].shape[1] == norm.units):
        layers = []
    if before := layer_before(norm.name, layers):
        layers = [before]
    fitting = [layer for layer in layers if layer.units == norm.units and layer.norm is None]
    own = words(norm.name)
    closest = max((len(words(layer.name) & own) for layer in fitting), default=0)
    fitting = [layer for layer in fitting if len(words(layer.name) & own) == closest]
    numbered = [layer for layer in fitting if numbers(layer.name) == numbers(norm.name) != ()]
    adjacent = [layer for layer in fitting if ordered and layer.position == norm.position - 1]
    for candidates in (fitting, [x for x in adjacent if not numbered or x in numbered], numbered):
        if len(candidates) == 1 and not _may_precede(norm, candidates[0], ordered):
            return candidates[0]
    raise BadInput(f"nothing shows which layer's output {norm.name} normalises; {USE_MODEL}.")


def layer_before(name: str, layers: list[FoundLayer]) -> FoundLayer | None:
    """The nearest layer before it in the same Sequential."""
    place = slot(name)
    earlier = {
        at[1]: layer
        for layer in layers
        if place and (at := slot(layer.name)) and at[0] == place[0] and at[1] < place[1]
    }
    return earlier[max(earlier)] if earlier else None


def _may_precede(norm: FoundLayer, layer: FoundLayer, ordered: bool) -> bool:
    """Whether `norm` could take the layer's input instead, as a norm of observations does."""
    here, there = slot(norm.name), slot(layer.name)
    if here and there and here[0] == there[0]:
        return here[1] < there[1]
    earlier = norm.position < layer.position if ordered else numbers(norm.name) == (0,)
    return earlier and layer.shape[1] == norm.units
