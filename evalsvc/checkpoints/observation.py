"""How observations are scaled before the network sees them."""

import numpy as np

from evalsvc.checkpoints.reading import Reading
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.network import Observation
from evalsvc.system.errors import BadInput


def is_image(observation: Observation) -> bool:
    return observation.dtype == "uint8" and len(observation.shape) > 1


def bounds(env: EnvInfo) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and highest observation, if the environment sets real limits."""
    if is_image(env.observation):
        return np.zeros(1), np.full(1, 255.0)
    low, high = np.array(env.low, np.float64), np.array(env.high, np.float64)
    bounded = low.size and np.abs([low, high]).max() < 1e30 and (high > low).all()
    return (low, high) if bounded and len(env.observation.shape) == 1 else None


def scaled_observation(
    env: EnvInfo, reading: Reading, *, self_scaling: bool = False
) -> Observation:
    """`self_scaling` says that the network does the standard scaling itself."""
    observation, scaling = env.observation, reading.scaling or "standard"
    if self_scaling and scaling == "standard":
        scaling = "none"
    if scaling == "standard":
        observation = observation.with_pixels_scaled()
    shape = observation.network_shape if observation.parts else observation.shape
    offset, divisor = [0.0], [255.0 if scaling == "standard" and is_image(observation) else 1.0]
    if scaling in ("minmax", "symmetric"):
        if (limits := bounds(env)) is None:
            raise BadInput(
                f"{scaling} scaling needs bounds, and {reading.env} has none. "
                "Give offset and divisor instead."
            )
        low, high = limits
        start, span = (
            (low, high - low) if scaling == "minmax" else ((low + high) / 2, high / 2 - low / 2)
        )
        offset, divisor = start.tolist(), span.tolist()
    numbers = {"offset": reading.offset or offset, "divisor": reading.divisor or divisor}
    for key, given in numbers.items():
        if len(given) not in (1, *shape[-1:]):
            raise BadInput(
                f"{key} has {len(given)} numbers, but observations have shape "
                f"{list(shape)}. Give one, or one for each entry of the last axis."
            )
    if observation.one_hot and (reading.offset or reading.divisor or reading.clip):
        raise BadInput("a discrete state is one-hot, not scaled. Remove offset, divisor and clip.")
    scales = {key: tuple(given) for key, given in numbers.items()}
    return observation.model_copy(update={**scales, "clip": reading.clip})
