"""evalsvc's own checkpoints: a `torch.save` dict of plain values and tensors."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.contents import Contents, count
from evalsvc.checkpoints.reading import Reading
from evalsvc.checkpoints.structure.layers import as_float32, check_network
from evalsvc.spec.agent import Described, TrainingFacts, Weights
from evalsvc.spec.atari import Pixels
from evalsvc.spec.muzero import MuZeroNetwork, MuZeroWeights
from evalsvc.spec.network import Network
from evalsvc.spec.ngu import NguNetwork
from evalsvc.spec.protocol import PlaySettings
from evalsvc.spec.search import DEFAULT_SIMULATIONS
from evalsvc.system.errors import BadInput
from evalsvc.system.files import atomic_path

FORMAT = "evalsvc"
FORMAT_VERSION = 2
_FIRST_PLAY_SETTINGS = {
    *("env", "epsilon", "max_steps", "sticky_prob", "noop_max", "frame_skip", "max_frames"),
    *("full_action_space", "serve", "risk", "noisy"),
}
_LIBRARIES = ("evalsvc", "torch", "numpy", "gymnasium", "ale-py")


def write_checkpoint(
    path: Path,
    weights: Described,
    *,
    algorithm: str,
    training: TrainingFacts,
    play: PlaySettings,
    pixels: Pixels,
    step: int,
    seed: int,
) -> None:
    """Write a file that appears whole or not at all, and opens with `weights_only=True`."""
    import torch

    if isinstance(weights.network, NguNetwork):
        training = training.model_copy(update=weights.network.arm_facts())
    document = {
        "format": FORMAT,
        "format_version": _oldest_format(weights.network, training, play),
        "algorithm": str(algorithm),
        "step": int(step),
        "seed": int(seed),
        "network": weights.network.model_dump(mode="json"),
        "training": training.model_dump(mode="json"),
        "play": play.model_dump(mode="json", exclude_none=True),
        "pixels": pixels.model_dump(mode="json"),
        "versions": {name: version(name) for name in _LIBRARIES},
        "weights": {name: torch.tensor(array) for name, array in weights.arrays.items()},
    }
    # Given a path, torch would write the temporary name into the archive.
    with atomic_path(path) as partial, partial.open("wb") as file:
        torch.save(document, file)


def _oldest_format(
    network: Network | MuZeroNetwork, training: TrainingFacts, play: PlaySettings
) -> int:
    """A file that uses nothing new stays readable by the first release."""
    if isinstance(network, MuZeroNetwork):
        return FORMAT_VERSION
    layers = [layer for _, layer, _ in network.layers()]
    parts = (network, network.observation, network.head, training, *layers)
    is_new = (
        any(
            field.exclude_if and not field.exclude_if(getattr(part, name))
            for part in parts
            for name, field in type(part).model_fields.items()
        )
        or network.head.kind == "policy"
        or any(layer.activation == "prelu" for layer in layers)
        or play.model_dump(exclude_none=True).keys() - _FIRST_PLAY_SETTINGS
    )
    return FORMAT_VERSION if is_new else 1


def is_native(document: dict[str, Any]) -> bool:
    return isinstance(document.get("format"), str) and document["format"] == FORMAT


def read_native(document: dict[str, Any]) -> Contents:
    found = count(document["format_version"])
    if found not in (1, FORMAT_VERSION):
        raise BadInput(
            f"it has format version {found}, and this evalsvc reads up to {FORMAT_VERSION}. "
            "Upgrade evalsvc to read this newer file."
        )
    plans = "dynamics" in document["network"]
    kind = NguNetwork if "arms" in document["network"] else Network
    network = (MuZeroNetwork if plans else kind).checked(document["network"], "its network")
    usual = {"action_mask": False, "simulations": DEFAULT_SIMULATIONS if plans else None}
    check_network(network)
    arrays = document["weights"]
    if {name: array.shape for name, array in arrays.items()} != network.weight_shapes():
        raise ValueError("its weights are not those of the network that it describes")
    arrays = {name: as_float32(name, array) for name, array in arrays.items()}
    return Contents(
        format=FORMAT,
        body=Weights(network, arrays)
        if isinstance(network, Network)
        else MuZeroWeights(network, arrays),
        describes_itself=True,
        stated=Reading.of(
            PlaySettings.checked(usual | document["play"], "its environment"),
            TrainingFacts.checked(document["training"], "its training facts"),
            Pixels.checked(document["pixels"], "its pixels"),
        ),
        stated_on_atari=Reading(frame_skip=4),  # the trainer's, whatever the id's own is
        algorithm=format(document["algorithm"], ".100s"),
        step=count(document["step"]),
        seed=count(document["seed"]),
    )
