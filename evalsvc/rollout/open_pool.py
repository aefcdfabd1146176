"""Starts the pool that a command's options ask for."""

from collections.abc import Callable

from evalsvc.rollout.local import LocalPool
from evalsvc.rollout.pool import Pool, Progress
from evalsvc.runtime.hardware import usable_cores
from evalsvc.spec.options import EvaluateOptions


def open_pool(options: EvaluateOptions, progress: Callable[[Progress], None] | None = None) -> Pool:
    """Use it in a `with` block. Its workers stay warm from one checkpoint to the next."""
    if options.cluster:
        from evalsvc.rollout.cluster.pool import ClusterPool

        return ClusterPool(options.cluster, progress)
    return LocalPool(options.workers or min(usable_cores(), options.episodes), progress)
