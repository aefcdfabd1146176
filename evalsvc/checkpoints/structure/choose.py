"""Chooses among wirings that shapes allow, or refuses to."""

from collections.abc import Iterable
from itertools import combinations

from evalsvc.checkpoints.reading import Undecided, as_toml
from evalsvc.checkpoints.structure.names import container, words
from evalsvc.checkpoints.structure.wiring import Wiring

_VALUE_WORDS = {"v", "val", "value", "values", "vf"}
_ADVANTAGE_WORDS = {"a", "adv", "advantage", "advantages"}


def only(wirings: list[Wiring]) -> Wiring:
    if len(wirings) == 1:
        return wirings[0]
    choices = [wiring.settings() for wiring in wirings]
    first, second = ("\n  ".join(as_toml(choice)) for choice in choices[:2])
    raise Undecided(
        f"its layers fit together in {len(wirings)} ways. Say which in a spec, such as\n"
        f"  {first}\nor\n  {second}",
        choices,
    )


def choose(tiers: Iterable[list[Wiring]]) -> Wiring | None:
    """The one wiring left once order, names and symmetry have had their say."""
    wirings: list[Wiring] = []
    for tier in tiers:
        if agreeing := [w for w in tier if _keeps_containers(w) and _names_agree(w)]:
            wirings = agreeing
            break
        wirings = wirings or tier
    symmetric = [wiring for wiring in wirings if _is_symmetric(wiring)]
    return only(symmetric or wirings) if wirings else None


def _keeps_containers(wiring: Wiring) -> bool:
    """No Sequential is shared out among the torso and the streams."""
    parts = (wiring.torso, wiring.value_stream, wiring.q_stream)
    homes = [{container(layer.name) for layer in part} - {None} for part in parts]
    return not wiring.value_stream or not any(x & y for x, y in combinations(homes, 2))


def _names_agree(wiring: Wiring) -> bool:
    """If any hidden layer is named after a stream, each stream has just those named after it."""
    if not wiring.value_stream:
        return True
    value, advantage = words(wiring.value_stream[-1].name), words(wiring.q_stream[-1].name)
    hidden, marks = wiring.hidden, [value - advantage, advantage - value]
    # The `fc` of `fc_value` marks nothing unless the other head's own word comes back too.
    if not all(any(words(layer.name) & mark for layer in hidden) for mark in marks):
        marks = [set(), set()]
    marks = [marks[0] | _VALUE_WORDS - advantage, marks[1] | _ADVANTAGE_WORDS - value]
    named = tuple(
        {layer for layer in hidden if words(layer.name) & own and not words(layer.name) & other}
        for own, other in (marks, marks[::-1])
    )
    return not any(named) or named == (set(wiring.value_stream[:-1]), set(wiring.q_stream[:-1]))


def _is_symmetric(wiring: Wiring) -> bool:
    return len(wiring.value_stream) in (0, len(wiring.q_stream))
