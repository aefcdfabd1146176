"""The one interface behind which every environment is played."""

import hashlib
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import Flags
from evalsvc.spec.signature import Arrays
from evalsvc.system.errors import BadInput

Step = tuple[float, bool, bool, bool]
"""Raw reward, terminated, truncated, and whether a life was lost."""
DIGEST_BYTES = 16
NO_SEED = -1


class Game(Protocol):
    @property
    def observation(self) -> NDArray[Any]:
        """What the agent sees now. Valid until the next step."""

    @property
    def inputs(self) -> Arrays:
        """The same, under the names that a model takes it by."""

    def as_given(self) -> Any:
        """A copy of the observation, with the environment's own nesting, types and values."""

    def mask(self) -> Flags | None:
        """The actions that are allowed now, where the game says."""

    def figures(self) -> dict[str, float]:
        """The last number that each key of `info` has had in this episode."""

    def fingerprint(self) -> bytes:
        """Short, and equal exactly when observations are."""

    def reset(self, seed: int) -> None: ...

    def executed(self, action: int) -> int:
        """The action to play when the agent asks for `action`; a serve rule may replace it."""

    def step(self, action: int) -> Step: ...

    def render(self) -> NDArray[np.uint8] | None:
        """The screen as RGB, where the game can draw one."""

    def close(self) -> None: ...


def episode_fault(what: str, seed: int, step: int, who: str = "environment") -> BadInput:
    """Steps count from 0, as in the store, and -1 is the reset."""
    if seed == NO_SEED:
        return BadInput(f"The {who} {what} while it was loaded or made. Check its code.")
    where = "in reset" if step < 0 else f"at step {step} (call {step + 1} of step)"
    if who != "environment":
        where = "at the start" if step < 0 else f"at step {step}"
    return BadInput(
        f"The {who} {what} {where} of the episode with seed {seed}. "
        f"To see it alone, run with --seed {seed} --episodes 1."
    )


def digest(array: NDArray[Any]) -> bytes:
    return hashlib.sha256(array.data).digest()[:DIGEST_BYTES]
