"""How much of a network is in use, from its hidden activations on probe states."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

DORMANT_TAU = 0.025
SRANK_DELTA = 0.01
STATES_PER_UNIT = 2


class LayerActivity:
    """Totals over batches of one layer's activations, [B, units] or [B, channels, H, W]."""

    def __init__(self) -> None:
        self._magnitude: Any = 0.0
        self._first: NDArray[np.float32] | None = None
        self._varies: Any = False

    def add(self, activations: NDArray[np.float32]) -> None:
        by_unit = activations.reshape(*activations.shape[:2], -1)
        if self._first is None:
            self._first = by_unit[0].copy()
        self._magnitude += np.abs(by_unit).sum(axis=0).mean(axis=1, dtype=np.float64)
        self._varies |= (by_unit != self._first).any(axis=0).any(axis=1)

    @property
    def dormant(self) -> NDArray[np.bool_]:
        """Sokar et al. 2023: mean |activation| at most tau times the layer's average of it."""
        return np.asarray(self._magnitude <= DORMANT_TAU * self._magnitude.mean())

    @property
    def dead(self) -> NDArray[np.bool_]:
        """Constant, not merely zero: a saturated tanh says as little as a silent ReLU."""
        return ~np.asarray(self._varies)


def srank(features: NDArray[np.float32]) -> int | None:
    """Kumar et al. 2021, of [states, units]; None where the sample would cap the rank."""
    states, units = features.shape
    if states < STATES_PER_UNIT * units:
        return None
    wide = features.astype(np.float64)
    # The Gram matrix's eigenvalues give the singular values several times faster than an SVD.
    singular = np.sqrt(np.linalg.eigvalsh(wide.T @ wide).clip(0))[::-1]
    if not singular.any():
        return 0
    return int(np.searchsorted(singular.cumsum(), (1 - SRANK_DELTA) * singular.sum())) + 1
