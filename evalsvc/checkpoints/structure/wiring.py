"""Works out from shapes which layers form the torso, the Q stream and the value stream."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import FoundLayer
from evalsvc.checkpoints.structure.names import listed, numbers, slot, stem
from evalsvc.spec.network import Shape
from evalsvc.system.errors import BadInput

Chain = tuple[FoundLayer, ...]
Advance = Callable[[Shape, Chain, FoundLayer], Shape | None]
"""The shape after a layer that follows a chain, or None if it does not fit there."""
Precedes = Callable[[FoundLayer, FoundLayer], bool]

PARTS = ("torso", "value_stream", "q_stream")
_SEARCH_STEPS = 20_000


@dataclass(frozen=True, slots=True)
class Wiring:
    torso: Chain
    value_stream: Chain
    q_stream: Chain

    @property
    def hidden(self) -> Chain:
        return self.torso + self.value_stream[:-1] + self.q_stream[:-1]

    def settings(self) -> dict[str, list[str]]:
        return {part: [layer.name for layer in getattr(self, part)] for part in PARTS}


def find_wirings(
    layers: list[FoundLayer], shape: Shape, advance: Advance, reading: Reading, ordered: bool
) -> Iterator[list[Wiring]]:
    """The ways to join all the layers: first those that keep their order, then looser ones."""
    stated = _stated_parts(layers, reading)

    def by_number(x: FoundLayer, y: FoundLayer) -> bool:
        return stem(x.name) == stem(y.name) and numbers(x.name) < numbers(y.name)

    def by_declaration(x: FoundLayer, y: FoundLayer) -> bool:
        return by_number(x, y) if stem(x.name) == stem(y.name) else x.position < y.position

    if len(stated) == len(PARTS):
        yield [Wiring(**stated)] if _fits(Wiring(**stated), layers, shape, advance) else []
        return
    start = tuple(layer for layer in layers if layer.stage_place is not None)
    if (after := _after(start, shape, advance)) is None:
        return
    for precedes in (by_declaration, by_number, lambda x, y: False)[0 if ordered else 1 :]:
        yield [
            wiring
            for wiring in _Search(advance, precedes).wirings(
                start, after, tuple(layers[len(start) :])
            )
            if all(getattr(wiring, part) == chain for part, chain in stated.items())
        ]


def _stated_parts(layers: list[FoundLayer], reading: Reading) -> dict[str, Chain]:
    by_name = {layer.name: layer for layer in layers}
    stated = {part: names for part in PARTS if (names := getattr(reading, part)) is not None}
    for part, names in stated.items():
        if unknown := [name for name in names if name not in by_name]:
            raise BadInput(f"{part} names {listed(unknown)}; its layers are {listed([*by_name])}.")
    return {part: tuple(by_name[name] for name in names) for part, names in stated.items()}


def _fits(wiring: Wiring, layers: list[FoundLayer], start: Shape, advance: Advance) -> bool:
    used = wiring.torso + wiring.value_stream + wiring.q_stream
    if not wiring.q_stream or len(used) != len(layers) or set(used) != set(layers):
        return False
    streams = (wiring.value_stream, wiring.q_stream)
    return all(_after(wiring.torso + stream, start, advance) for stream in streams)


def _after(path: Chain, start: Shape, advance: Advance) -> Shape | None:
    shape: Shape | None = start
    for index, layer in enumerate(path):
        shape = shape and advance(shape, path[:index], layer)
    return shape


class _Search:
    def __init__(self, advance: Advance, precedes: Precedes) -> None:
        self.advance, self.precedes, self.steps = advance, precedes, 0

    def wirings(self, torso: Chain, shape: Shape, rest: Chain) -> Iterator[Wiring]:
        if not rest:
            yield Wiring(torso[:-1], (), torso[-1:])
        # Nothing branches off from the middle of a Sequential.
        if not (torso and _continues(torso[-1], rest)):
            for value, others in self._chains(torso, shape, rest, skipping=True):
                for advantage, unused in self._chains(torso, shape, others, skipping=False):
                    if not unused and value[-1].units < advantage[-1].units:
                        yield Wiring(torso, value, advantage)
        for layer, after, others in self._next(torso, shape, rest, skipping=False):
            yield from self.wirings((*torso, layer), after, others)

    def _chains(
        self, path: Chain, shape: Shape, rest: Chain, skipping: bool
    ) -> Iterator[tuple[Chain, Chain]]:
        for layer, after, others in self._next(path, shape, rest, skipping):
            yield (layer,), others
            for chain, unused in self._chains((*path, layer), after, others, skipping):
                yield (layer, *chain), unused

    def _next(
        self, path: Chain, shape: Shape, rest: Chain, skipping: bool
    ) -> Iterator[tuple[FoundLayer, Shape, Chain]]:
        """Each layer that can come next. `skipping` leaves earlier ones for the other stream."""
        self.steps += len(rest)
        if self.steps > _SEARCH_STEPS:
            raise BadInput(
                "its layers could be joined in too many ways to try. "
                "List them in a spec as torso, value_stream and q_stream."
            )
        for layer in rest:
            if not skipping and any(self.precedes(other, layer) for other in rest):
                continue
            if path and self.precedes(layer, path[-1]):
                continue
            if after := self.advance(shape, path, layer):
                yield layer, after, tuple(other for other in rest if other is not layer)


def _continues(layer: FoundLayer, rest: Chain) -> bool:
    """Whether a later layer sits in the same Sequential, past an activation.

    Neighbouring positions prove nothing: that is how a ModuleList numbers its members.
    """
    place = slot(layer.name)
    if place is None:
        return False
    later = [at[1] - place[1] for x in rest if (at := slot(x.name)) and at[0] == place[0]]
    return min((gap for gap in later if gap > 0), default=0) > 1
