"""Asks a model that the store keeps about states of our choosing, on the CPU."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from evalsvc.export.model import noise_size_of
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.session import Arrays, open_session, without_noise
from evalsvc.system.errors import BadInput


def open_kept_model(path: Path) -> Callable[[NDArray[Any]], Arrays]:
    """From observations to outputs, with noisy layers at their mean weights."""
    if not path.is_file():
        raise BadInput(
            f"This needs the run's model, and the store does not have {path}. "
            "Evaluate the checkpoint again with this --db."
        )
    session, noise_size = open_session(path, CPU_PROVIDER), noise_size_of(path.read_bytes())
    return lambda observations: session.run(without_noise(observations, noise_size))
