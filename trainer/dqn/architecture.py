"""The network that a run's settings describe."""

from functools import partial

import numpy as np
from evalsvc_trainer.settings import DeepSettings

from evalsvc.spec.network import Head, Layer, Network, Observation, midpoints
from evalsvc.system.errors import BadInput

MAX_PARAMETERS = 500_000_000
CONVOLUTIONS = {  # channels, kernel, stride
    "mlp": (),
    "nature": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
    "small": ((16, 8, 4), (32, 4, 2)),  # Mnih et al. (2013)
    "data-efficient": ((32, 5, 5), (64, 5, 5)),
}


def describe_network(settings: DeepSettings, observation: Observation, actions: int) -> Network:
    """All but the last hidden layer form the backbone; each stream has its own last one."""
    head = _head(settings)
    divisor = settings.observation_divisor
    shape = observation.network_shape if observation.parts else observation.shape
    if len(divisor) not in (1, *shape[-1:]):
        raise BadInput(
            f"observation_divisor has {len(divisor)} numbers, but {settings.env}'s observations "
            f"are {list(shape)}. Give one number, or one for each entry."
        )
    dense = partial(Layer, activation="relu", norm="layer" if settings.layer_norm else None)
    backbone = (
        *(
            Layer(units=units, activation="relu", kernel=(kernel, kernel), stride=stride)
            for units, kernel, stride in CONVOLUTIONS[settings.torso]
        ),
        *(dense(units=units) for units in settings.hidden[:-1]),
    )
    if head.kind == "implicit" and not backbone:
        raise BadInput("An implicit head needs features to mix with. Give two hidden layers.")
    shared, scaling = settings.backbone == "shared", dict[str, object](divisor=divisor)
    if settings.torso != "mlp" and len(shape) == 3 and shape[2] < shape[0]:
        scaling["channels_last"] = True

    def stream(width: int) -> tuple[Layer, ...]:
        return (
            *(() if shared else backbone),
            dense(units=settings.hidden[-1], noisy=settings.noisy),
            Layer(units=width * head.outputs_per_action, activation="none", noisy=settings.noisy),
        )

    network = Network.checked(
        {
            "observation": observation.with_pixels_scaled().model_copy(update=scaling),
            "actions": actions,
            "torso": backbone if shared else (),
            "q_stream": stream(actions),
            "value_stream": stream(1) if settings.dueling else (),
            "centring": settings.centring,
            "head": head,
        },
        f"The {settings.torso} torso does not fit {settings.env} (try torso=mlp)",
    )
    if network.parameters > MAX_PARAMETERS:
        raise BadInput(
            f"That network has {network.parameters:,} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. Make hidden smaller."
        )
    return network


def _head(settings: DeepSettings) -> Head:
    if settings.head == "scalar":
        return Head()
    if settings.head == "categorical":
        support = np.linspace(settings.v_min, settings.v_max, settings.atoms)
        return Head(kind="categorical", support=tuple(support.tolist()))
    return Head(kind=settings.head, taus=midpoints(settings.quantiles))


def normalised(observation: Observation, seen: np.ndarray, reach: float) -> Observation:
    """Scaled so that each entry spans [-reach, reach] over `seen`, unless a flag or constant."""
    if not observation.shape or observation.parts:
        return observation
    entries = seen.reshape(-1, observation.shape[-1]).astype(np.float64)
    low, high = entries.min(axis=0), entries.max(axis=0)
    alone = (low == high) | np.isin(entries, (0, 1)).all(axis=0)
    if alone.all():
        return observation
    offset = np.where(alone, 0, (low + high) / 2)
    divisor = np.where(alone, 1, (high - low) / (2 * reach))
    return observation.model_copy(
        update={"offset": tuple(offset.tolist()), "divisor": tuple(divisor.tolist())}
    )
