"""The one interface behind which every environment is played."""

import hashlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Step = tuple[float, bool, bool, bool]
"""Raw reward, terminated, truncated, and whether a life was lost."""
DIGEST_BYTES = 16


class Game(Protocol):
    @property
    def observation(self) -> NDArray[Any]:
        """What the agent sees now. Valid until the next step."""

    def fingerprint(self) -> bytes:
        """Short, and equal exactly when observations are."""

    def reset(self, seed: int) -> None: ...

    def executed(self, action: int) -> int:
        """The action to play when the agent asks for `action`; a serve rule may replace it."""

    def step(self, action: int) -> Step: ...

    def render(self) -> NDArray[np.uint8] | None:
        """The screen as RGB, where the game can draw one."""


def digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(array.data).digest()[:DIGEST_BYTES]
