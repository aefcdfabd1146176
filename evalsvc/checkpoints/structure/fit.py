"""Fits a file's layers to an environment, and explains why when they do not fit."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from evalsvc.checkpoints.reading import Reading, Undecided, as_toml, either
from evalsvc.checkpoints.structure.cells import extra_inputs
from evalsvc.checkpoints.structure.choose import choose, only
from evalsvc.checkpoints.structure.heads import HeadClues
from evalsvc.checkpoints.structure.layers import USE_MODEL, FoundLayer
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import listed, parent_of, words
from evalsvc.checkpoints.structure.residual import POOL
from evalsvc.checkpoints.structure.wiring import Chain, Wiring, find_wirings
from evalsvc.spec.network import Layer, Shape
from evalsvc.system.errors import BadInput

_STANDARD = {"stride": (4, 2, 1), "padding": (0,)}
_USUAL_STRIDES = (1, 2, 3, 4, 5, [4, 2, 1], [4, 2], [2, 1])


@dataclass(frozen=True, slots=True)
class Geometry:
    """The strides, padding and pool that the spec, the file or standard gives each convolution."""

    reading: Reading
    modules: Modules
    actions: int

    def layer(self, found: FoundLayer, before: Chain) -> Layer:
        if not found.is_conv:
            return Layer(units=found.units, activation="none", cell=found.cell)
        if (place := found.stage_place) is not None:
            stage = {"padding": 1, "pool": None if place else POOL, "skip": place in (2, 4)}
            return Layer(units=found.units, activation="none", kernel=(3, 3), **stage)
        depth, settings = sum(layer.is_conv for layer in before), {}
        for key, stated in (("stride", self.reading.strides), ("padding", self.reading.padding)):
            sizes = stated or _STANDARD[key]
            pickled = None if stated else self.modules.conv_setting(found, key)
            settings[key] = sizes[min(depth, len(sizes) - 1)] if pickled is None else pickled
        kernel, pools = (found.shape[2], found.shape[3]), self.reading.pool or (1,)
        size = pools[min(depth, len(pools) - 1)]
        pool = (size, size, 0) if size > 1 else None
        return Layer(units=found.units, activation="none", kernel=kernel, pool=pool, **settings)

    def advance(self, shape: Shape, before: Chain, found: FoundLayer) -> Shape | None:
        if not found.is_conv:
            extra = found.shape[1] - math.prod(shape)
            fits = not extra or (found.cell and extra in extra_inputs(self.actions))
            return (found.units,) if fits else None
        try:
            return (
                self.layer(found, before).output_shape(shape)
                if found.shape[1] == shape[0]
                else None
            )
        except ValueError:
            return None

    def after(self, shape: Shape, chain: Chain) -> Shape:
        for index, found in enumerate(chain):
            shape = self.layer(found, chain[:index]).output_shape(shape)
        return shape


def fit(
    layers: list[FoundLayer],
    shape: Shape,
    geometry: Geometry,
    clues: HeadClues,
    ordered: bool,
) -> Wiring:
    """The one way to wire `layers` from observations of `shape` to the actions."""
    reading, actions = geometry.reading, geometry.actions
    layers = [layer for layer in layers if layer is not clues.embedding]
    if any("fraction" in words(layer.name) for layer in layers):
        raise BadInput(f"it has FQF's network that proposes fractions; {USE_MODEL}.")
    seen: list[Wiring] = []

    def ends_well(wiring: Wiring) -> bool:
        seen.append(wiring)
        width = _width(wiring, actions)
        return width is not None and clues.allows(width)

    tiers = find_wirings(layers, shape, geometry.advance, reading, ordered)
    wiring = choose([wiring for wiring in tier if ends_well(wiring)] for tier in tiers)
    if wiring is None:
        raise (
            _wrong_outputs(seen, actions, clues, reading)
            if seen
            else _misfit(layers, shape, geometry)
        )
    return (
        _split_at_embedding(wiring, shape, geometry, clues.embedding) if clues.embedding else wiring
    )


def _width(wiring: Wiring, actions: int) -> int | None:
    """The outputs for each action, if both streams agree on it."""
    width, rest = divmod(wiring.q_stream[-1].units, actions)
    if rest or wiring.q_stream[-1].is_conv or wiring.q_stream[-1].cell:
        return None
    return width if not wiring.value_stream or wiring.value_stream[-1].units == width else None


def _wrong_outputs(
    seen: list[Wiring], actions: int, clues: HeadClues, reading: Reading
) -> BadInput:
    wiring = next((wiring for wiring in seen if _width(wiring, actions)), seen[0])
    outputs = wiring.q_stream[-1].units
    every_action = ", or set full_action_space = true in a spec" if outputs == 18 else ""
    if clues.kind == "scalar" and _width(wiring, actions):
        return Undecided(
            f"its last layer has {outputs} outputs, but {reading.env} has {actions} actions. Check "
            f"--env{every_action}. If each action has a distribution of {outputs // actions}, say "
            'which kind in a spec: head = "quantile" (and order, if it is quantile-major), '
            'or head = "categorical" with v_min and v_max.',
            [] if reading.head else either("head", "quantile", "categorical"),
        )
    if wiring.value_stream and outputs % wiring.value_stream[-1].units:
        return BadInput(
            f"{wiring.value_stream[-1].name} and {wiring.q_stream[-1].name} are not the two ends "
            "of one dueling network. In a spec, set network or ignore to leave layers out."
        )
    each = f" of {len(clues.levels)} outputs each" if clues.levels else ""
    return BadInput(
        f"its {clues.kind} head has {outputs} outputs, but {reading.env} has {actions} actions"
        f"{each}. Give the environment that it was trained on with --env{every_action}."
    )


def _misfit(layers: list[FoundLayer], shape: Shape, geometry: Geometry) -> BadInput:
    found = f"its layers ({listed([str(layer) for layer in layers], 12)})"
    env = geometry.reading.env
    convs = tuple(layer for layer in layers if layer.is_conv)
    if not any(geometry.advance(shape, (), layer) for layer in convs or layers):
        stack = f", or set stack = {convs[0].shape[1]}" if convs and len(shape) == 3 else ""
        if stack and convs[0].shape[1] % 3 == 0:
            stack += " if those are grey frames and not colours"
        return BadInput(
            f"{found} do not take {env}'s observations, of shape {list(shape)}. "
            f"Give the environment that it was trained on with --env{stack}. If it saw them "
            "through wrappers, build those with --env-factory MODULE:FACTORY."
        )
    if convs and (choices := _other_geometries(layers, shape, geometry)):
        lines = " or ".join(" with ".join(as_toml(choice)) for choice in choices[:3])
        return Undecided(
            f"{found} do not fit {env} at strides 4, 2, 1. Give the right ones in a spec; "
            f"these would fit: {lines}. For any other geometry, {USE_MODEL}.",
            choices,
        )
    settings = (
        "strides, padding, pool, impala or size"
        if convs
        else "network or ignore to leave layers out"
    )
    return BadInput(
        f"{found} form no plain, dueling or actor-critic network for {env}. In a spec, set "
        f"{settings}; or {USE_MODEL}."
    )


def _other_geometries(
    layers: list[FoundLayer], shape: Shape, geometry: Geometry
) -> list[dict[str, Any]]:
    """The usual strides and paddings that bring the convolutions to a dense layer's input."""
    reading = geometry.reading
    convs = tuple(layer for layer in layers if layer.is_conv)
    inputs = {layer.shape[1] for layer in layers if not layer.is_conv}

    def fits(choice: dict[str, Any]) -> bool:
        other = replace(geometry, reading=reading.under(Reading(**choice)))
        try:
            return math.prod(other.after(shape, convs)) in inputs
        except ValueError:
            return False

    chained = all(first.units == second.shape[1] for first, second in pairwise(convs))
    if reading.strides or reading.padding or reading.pool or not chained or fits({}):
        return []
    paddings: tuple[dict[str, int], ...] = ({}, {"padding": 1}, {"padding": 2})
    usual = [{"strides": strides} | padding for padding in paddings for strides in _USUAL_STRIDES]
    return list(filter(fits, usual + [{"strides": 1, "pool": 2} | one for one in paddings]))


def _split_at_embedding(
    wiring: Wiring, shape: Shape, geometry: Geometry, embedding: FoundLayer
) -> Wiring:
    """Ends the torso where tau's embedding multiplies the features."""
    chain = wiring.torso + wiring.q_stream
    fixed = wiring.value_stream or geometry.reading.torso is not None
    cuts = [
        cut
        for cut in ([len(wiring.torso)] if fixed else range(1, len(chain)))
        if math.prod(geometry.after(shape, chain[:cut])) == embedding.units
    ]
    if not cuts:
        raise BadInput(
            f"no shared layer has the {embedding.units} outputs of {embedding.name}; {USE_MODEL}."
        )
    if len(cuts) > 1:  # the features leave one module and the head is another
        kinship = {cut: len(parent_of([chain[cut - 1].name, chain[cut].name])) for cut in cuts}
        cuts = [cut for cut in cuts if kinship[cut] == min(kinship.values())]
    return only([Wiring(chain[:cut], wiring.value_stream, chain[cut:]) for cut in cuts])
