"""One count of episodes for a whole job, which may ask for them in many batches."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalsvc.rollout.pool import Progress


class EpisodeCounter:
    """Tells the episodes done, which never fall, and the most that there can be."""

    def __init__(self, most: int, tell: Callable[[int, int], None]) -> None:
        self._most, self._tell = most, tell
        self._done = 0
        self._last: int | None = None

    def __call__(self, batch: "Progress") -> None:
        # A later batch starts, with no steps, from episodes that were counted already.
        if self._last is None or batch.steps:
            self._done += batch.episodes_done - (self._last or 0)
        self._last = batch.episodes_done
        self._tell(min(self._done, self._most), self._most)
