"""The hash that stands for everything that happened in an episode."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike

from evalsvc.envs.game import Game
from evalsvc.spec.episode import EndReason

LONGEST_KEY_BYTES = 128


class Trace:
    """The seed is left out on purpose, so that equal episodes have equal hashes."""

    def __init__(self) -> None:
        self._sha = hashlib.sha256()

    def add(self, game: Game) -> bytes:
        """Take in the observation about to be acted on, and give a short key for it."""
        self._sha.update(fingerprint := game.fingerprint())
        short = len(fingerprint) <= LONGEST_KEY_BYTES
        return fingerprint if short else hashlib.sha256(fingerprint).digest()

    def sha256(self, actions: ArrayLike, rewards: ArrayLike, ending: EndReason) -> str:
        sha = self._sha.copy()
        sha.update(np.asarray(actions, "<i4").tobytes())
        sha.update(np.asarray(rewards, "<f8").tobytes())
        sha.update(ending.encode())
        return sha.hexdigest()


def end_reason(terminated: bool) -> EndReason:
    """A game that ends on its last allowed step has terminated: no tail is hidden."""
    return "terminated" if terminated else "truncated"
