"""Gives each PReLU's slopes to the layer that it follows."""

from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.layers import USE_MODEL, FoundLayer, FoundLayers, layer_before
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import listed, numbers
from evalsvc.checkpoints.structure.wiring import Chain
from evalsvc.checkpoints.tree import Array
from evalsvc.system.errors import BadInput


def take_slopes(parts: FoundLayers, reading: Reading, modules: Modules) -> dict[str, Array]:
    """Removes the PReLUs from the strays, and gives them by their module's name."""
    slopes = {}
    for key, array in list(parts.strays.items()):
        name, _, last = key.rpartition(".")
        if last != "weight" or array.ndim != 1:
            continue
        shown = "prelu" in name.lower() or modules.kind(name) == "PReLU"
        follows = layer_before(name, parts.layers)
        if shown or "prelu" in (reading.activation or ()) or (follows and array.size == 1):
            slopes[name] = parts.strays.pop(key)
        elif follows and reading.activation is None and not modules.kind(name):
            raise Undecided(
                f"{name} may be a PReLU, or a norm with no bias. For a PReLU, set activation = "
                f'"prelu" in a spec; else {USE_MODEL}.',
                either("activation", "prelu"),
            )
    return slopes


def place_slopes(slopes: dict[str, Array], layers: list[FoundLayer], hidden: Chain) -> None:
    loose = {name: slope for name, slope in slopes.items() if not layer_before(name, layers)}
    owners = [(layer_before(name, layers), name) for name in slopes if name not in loose]
    free = [x for x in hidden if not x.cell and all(x is not owner for owner, _ in owners)]
    if len(loose) == 1 and not numbers(*loose):  # one module, called after every layer
        owners += [(layer, name) for layer in free for name in loose]
    elif len(loose) == len(free):
        owners += zip(sorted(free, key=lambda x: x.position), loose, strict=True)
    elif loose:
        raise BadInput(f"nothing shows which layers {listed([*loose])} follow; {USE_MODEL}.")
    for layer, name in owners:
        if layer not in hidden or not layer or slopes[name].size not in (1, layer.units):
            raise BadInput(f"{name} is no PReLU of a hidden layer; {USE_MODEL}.")
        layer.slope = slopes[name]
