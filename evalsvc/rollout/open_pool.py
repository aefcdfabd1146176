"""Starts the pool that a command's options ask for."""

from collections.abc import Callable

from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.options import EvaluateOptions


def open_pool(
    options: EvaluateOptions,
    progress: Callable[[Progress], None] | None = None,
    *,
    many: bool = False,
) -> Pool:
    """Use it in a `with` block. Its workers stay warm from one checkpoint to the next.

    With `many`, checkpoints play side by side, so there is work for more cores than episodes.
    """
    if options.cluster:
        from evalsvc.rollout.cluster.pool import ClusterPool

        return ClusterPool(options.cluster, progress)
    cores = usable_cores() if many else min(usable_cores(), options.episodes)
    return LocalPool(options.workers or cores, progress)
