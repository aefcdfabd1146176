"""One count of episodes for a whole job, which may ask for them in many batches."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evalsvc.rollout.pool import Progress


class EpisodeCounter:
    """Tells the episodes done, which never fall, and the most that there can be, if known."""

    def __init__(self, most: int | None, tell: Callable[[int, int | None], None]) -> None:
        self._most, self._tell = most, tell
        self._done = 0
        self._last: dict[str, int] = {}
        self._lock = threading.Lock()  # a race plays several checkpoints at once

    def __call__(self, batch: "Progress") -> None:
        with self._lock:
            # A later batch starts, with no steps, from episodes that were counted already.
            if batch.steps or batch.name not in self._last:
                self._done += batch.episodes_done - self._last.get(batch.name, 0)
            self._last[batch.name] = batch.episodes_done
            self._tell(min(self._done, self._most or self._done), self._most)
