"""The hash that stands for everything that happened in an episode."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from evalsvc.spec.episode import EndReason


def trace_sha256(
    fingerprints: Iterable[bytes], actions: ArrayLike, rewards: ArrayLike, end_reason: EndReason
) -> str:
    """`fingerprints` are those of the observations acted on. The seed is left out on purpose."""
    sha = hashlib.sha256(b"".join(fingerprints))
    sha.update(np.asarray(actions, "<i4").tobytes())
    sha.update(np.asarray(rewards, "<f8").tobytes())
    sha.update(end_reason.encode())
    return sha.hexdigest()


def end_reason(terminated: bool) -> EndReason:
    """A game that ends on its last allowed step has terminated: no tail is hidden."""
    return "terminated" if terminated else "truncated"
