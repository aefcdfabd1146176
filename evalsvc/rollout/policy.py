"""Chooses actions for a batch of live episodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.analysis.distributions import cvar
from evalsvc.rollout.pool import Rollout
from evalsvc.runtime.session import Session
from evalsvc.spec.episode import Floats
from evalsvc.system.errors import BadInput

Decision = tuple[int, bytes, bytes]
"""The greedy action; Q, V and raw A as float32 bytes; the distributions likewise, or empty."""
MEMORY_BYTES = 16 << 20
ENTRY_OVERHEAD_BYTES = 300


class Policy:
    """Remembers recent decisions: the same observation has the same Q, so stalls are cheap."""

    def __init__(self, rollout: Rollout, session: Session) -> None:
        self._session, self._head = session, rollout.head
        self._cvar_alpha = rollout.protocol.cvar_alpha
        self.remembered: dict[bytes, Decision] = {}
        self.actions = 0

    def decide(
        self, observations: NDArray[Any], fingerprints: list[bytes], noise: Floats | None
    ) -> list[Decision]:
        noise_input = {} if noise is None else {"noise": noise}
        outputs = self._session.run({"observation": observations, **noise_input})
        q, distribution = outputs["q"], outputs.get("distribution")
        self.actions = q.shape[1]
        kept = [outputs[name] for name in ("q", "value", "raw_advantage") if name in outputs]
        values = np.concatenate(kept, axis=1)
        if not np.isfinite(values).all():
            raise BadInput(
                "The network gave a Q-value that is NaN or infinite. Check the input scaling, "
                "use --precision fp32, or go back to a checkpoint from before training diverged."
            )
        if distribution is not None and self._cvar_alpha:
            q = cvar(distribution, self._head, self._cvar_alpha)
        distributions = [b""] * len(q) if distribution is None else _rows(distribution)
        decisions = list(zip(q.argmax(axis=1).tolist(), _rows(values), distributions, strict=True))
        if noise is None:
            entry_bytes = values[0].nbytes + len(distributions[0]) + ENTRY_OVERHEAD_BYTES
            if len(self.remembered) * entry_bytes > MEMORY_BYTES:
                self.remembered.clear()
            self.remembered.update(zip(fingerprints, decisions, strict=True))
        return decisions


def _rows(array: Floats) -> list[bytes]:
    rows: list[bytes] = array.reshape(len(array), -1).view(f"V{array[0].nbytes}").ravel().tolist()
    return rows
