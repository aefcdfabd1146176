"""Works out which activation follows each layer, or refuses where the file leaves doubt."""

from evalsvc.checkpoints.reading import Reading, Undecided, either
from evalsvc.checkpoints.structure.heads import HeadClues, is_tianshou_embedding
from evalsvc.checkpoints.structure.layers import FoundLayer
from evalsvc.checkpoints.structure.modules import Modules
from evalsvc.checkpoints.structure.names import listed, slot
from evalsvc.checkpoints.structure.wiring import Chain, Wiring
from evalsvc.spec.network import Activation
from evalsvc.system.errors import BadInput

_POLICY_ACTIVATIONS: dict[str | None, Activation] = {
    "cleanrl": "tanh",
    "sb3": "tanh",
    "tianshou": "relu",
}


def find_activations(
    wiring: Wiring, clues: HeadClues, reading: Reading, modules: Modules, library: str | None
) -> dict[FoundLayer, Activation]:
    """`library` is what `--assume` names."""
    hidden, stated = wiring.hidden, reading.activation or ()
    if len(stated) not in (0, 1, len(hidden)):
        raise BadInput(f"activation lists {len(stated)} names. Give one, or {_each(hidden)}.")
    chosen: dict[FoundLayer, Activation] = {}
    for index, layer in enumerate(hidden):
        if layer.is_linear or layer.slope is not None:
            chosen[layer] = "none" if layer.is_linear else "prelu"
        elif reading.feature_activation and wiring.torso[-1:] == (layer,):
            chosen[layer] = reading.feature_activation
        elif len(stated) == len(hidden):
            chosen[layer] = stated[index]
        elif layer.cell:
            chosen[layer] = reading.cell_activation or "none"
        elif layer.stage_place is not None:
            chosen[layer] = stated[0] if stated else modules.usual_activation() or "relu"
        elif not stated and clues.kind == "policy" and _may_be_tanh(layer, hidden, modules):
            chosen[layer] = _after_policy_layer(layer, library)
        elif layer.is_lookup:
            chosen[layer] = reading.lookup_activation or _after_lookup(layer, hidden, modules)
        else:
            chosen[layer] = _after_hidden(layer, hidden, wiring, clues, reading, modules)
    for last in (*wiring.value_stream[-1:], wiring.q_stream[-1]):
        chosen[last] = reading.output_activation or modules.activation_after(last) or "none"
    for layer, activation in chosen.items():
        if activation == "prelu" and layer.slope is None:
            raise BadInput(f"it stores no slope for a PReLU after {layer.name}. Check activation.")
    return chosen


def _may_be_tanh(layer: FoundLayer, hidden: Chain, modules: Modules) -> bool:
    """Actor-critics on vectors use tanh as often as ReLU."""
    on_pixels = any(other.is_conv for other in hidden) and "mlp_extractor" not in layer.name
    return not (on_pixels or layer.is_lookup or modules.kind(layer.name))


def _after_policy_layer(layer: FoundLayer, library: str | None) -> Activation:
    if library in _POLICY_ACTIVATIONS:  # RecurrentPPO's `critic` stands in for an LSTM
        return "none" if layer.name == "critic" else _POLICY_ACTIVATIONS[library]
    raise Undecided(
        "it is an actor-critic, and those use tanh as often as ReLU. For the tanh of CleanRL or "
        "Stable-Baselines3, use --assume cleanrl or --assume sb3; or set activation in a spec.",
        either("activation", "tanh", "relu"),
    )


def _each(hidden: Chain) -> str:
    return f"one for each of {listed([layer.name for layer in hidden], 12)}"


def _after_hidden(
    layer: FoundLayer,
    hidden: Chain,
    wiring: Wiring,
    clues: HeadClues,
    reading: Reading,
    modules: Modules,
) -> Activation:
    ends_torso = wiring.torso[-1:] == (layer,)
    choices = either("feature_activation", "none", "relu") if ends_torso else []
    advice = 'set feature_activation, to "none" if none does'
    if ends_torso and not layer.is_conv and is_tianshou_embedding(clues.embedding):
        # Tianshou's feature net ends in a bare linear layer if it was given an output size.
        if ends := modules.ends_its_sequential(layer):
            return "none"
        doubt = ends is None
    else:
        # `forward` may or may not call an activation where a Sequential holds none.
        doubt = modules.lacks_activation_module(layer, hidden)
    shown = modules.activation_after(layer) or modules.usual_activation()
    found = reading.activation[0] if reading.activation else shown
    if doubt or found is None:
        raise Undecided(
            f"it does not show which activation follows {layer.name}, if any. In a spec, "
            f"{advice if doubt and ends_torso else f'list activation, {_each(hidden)}'}.",
            choices,
        )
    return found


def _after_lookup(layer: FoundLayer, hidden: Chain, modules: Modules) -> Activation:
    if shown := modules.activation_after(layer):
        return shown
    place = slot(layer.name)
    if place and (place[0], place[1] + 1) in {slot(other.name) for other in hidden}:
        return "none"
    raise Undecided(
        f"{layer.name} is an nn.Embedding, and nothing shows whether an activation follows it. In "
        'a spec, set lookup_activation = "none", as is usual, or "relu".',
        either("lookup_activation", "none", "relu"),
    )


def output_is_unknown(last: FoundLayer, reading: Reading, modules: Modules) -> bool:
    """A module with no weights follows the last layer, and nothing says which.

    It is played as an Identity, since any rising function would leave the actions as they are.
    """
    follows = modules.ends_its_sequential(last) is False and not modules.kind(last.name)
    return follows and not (reading.output_activation or modules.activation_after(last))
