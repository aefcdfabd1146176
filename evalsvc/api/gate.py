"""Pass or fail a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsvc.checkpoints.hub import fetched, with_fetched
from evalsvc.gating.run import run_gate
from evalsvc.live.model import from_live_objects
from evalsvc.rollout.open_pool import open_pool
from evalsvc.rollout.pool import Progress
from evalsvc.spec.gate import gate_options
from evalsvc.spec.results.verdict import Verdict
from evalsvc.store.store import Store


def gate(
    path: Any,
    *,
    config: str | Path | None = None,
    progress: Callable[[Progress], None] | None = None,
    baseline_was_latest: bool = False,
    **options: Any,
) -> Verdict:
    """Check a checkpoint file or a live model. A failed gate is a verdict, not an error.

    The options are those of `evalsvc gate`, by keyword: see `GateOptions`. They override the
    `config` file's. A queue that has replaced `latest` by a run's id sets `baseline_was_latest`.
    """
    path, options = from_live_objects(path, options)
    rules = gate_options(Path(config) if config else None, with_fetched(options))
    with open_pool(rules.evaluation(episodes=rules.budget), progress) as pool:
        store = Store(rules.db, rules.evidence)
        return run_gate(fetched(path), rules, store, pool, was_latest=baseline_was_latest)
