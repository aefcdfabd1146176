"""Finds the layer that looks up a row for each discrete state: an `nn.Embedding` or a Q-table."""

from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.layers import FoundLayer
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import words
from evalsvc.system.errors import BadInput

_NAMES = {"emb", "embed", "embedding", "embeddings", "embedder", "lookup", "table"}


def transpose_lookup(
    layers: list[FoundLayer], states: int | None, reading: Reading, modules: Modules
) -> None:
    """Makes of it the dense layer that gives the same row for a one-hot state."""
    if reading.lookup is False:
        return
    fitting = [
        layer
        for layer in layers
        if layer.arrays.keys() == {"weight"} and not layer.is_conv and layer.units == states
    ]
    named = [layer for layer in fitting if words(layer.name) & _NAMES]
    layer = next((layer for layer in (*named, *layers[:1]) if layer in fitting), None)
    if layer is None:
        if reading.lookup:
            has = f"{states} discrete states" if states else "no discrete states"
            raise BadInput(
                f"it looks up a row for each of {layers[0].units} states, but {reading.env} has "
                f"{has}. Give the environment that it was trained on with --env."
            )
        return
    kind = modules.kind(layer.name)
    if not (reading.lookup or kind or named) and layer.shape[1] == states:
        raise Undecided(
            f"{layer.name} is square and has no bias. In a spec, set lookup = true if it is an "
            "nn.Embedding, or lookup = false if it is a dense layer.",
            either("lookup", True, False),
        )
    if kind != "Linear":
        layer.arrays["weight"], layer.is_lookup = layer.arrays["weight"].T, True
