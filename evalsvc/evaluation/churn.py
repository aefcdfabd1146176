"""Policy churn: how many greedy actions changed since the same training's previous checkpoint."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalsvc.agents.policy import best_allowed
from evalsvc.checkpoints.formats.detect import checkpoint_sha256
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.spec.signature import Arrays, preferences
from evalsvc.store.errors import StoreLocked
from evalsvc.store.store import Store
from evalsvc.system.errors import BadInput, NotFound

_EARLIER = """
SELECT c.checkpoint_id, c.path, c.train_steps, r.model_sha256,
    r.created_at = max(r.created_at) OVER (PARTITION BY c.path) AS newest_there
FROM runs r JOIN run_checkpoints c USING (run_id)
WHERE r.protocol_id = $protocol AND r.precision = $precision AND c.parameters = $parameters
    AND c.algorithm IS NOT DISTINCT FROM $algorithm AND c.train_seed IS NOT DISTINCT FROM $seed
    AND c.train_steps != $steps
QUALIFY c.train_steps < $steps
ORDER BY c.train_steps DESC, r.created_at DESC
"""


def churn(prepared: PreparedAgent, store: Store, states: Arrays) -> dict[str, Any]:
    """The churn fields of `Diagnostics`; none if the store has no earlier checkpoint."""
    if prepared.model.kind == "function":  # no store keeps the earlier one
        return {}
    checkpoint, rows = prepared.agent.checkpoint, []
    same_training = {
        "protocol": prepared.protocol.protocol_id,
        "precision": prepared.model.precision,
        "parameters": checkpoint.parameters,
        "algorithm": checkpoint.algorithm,
        "seed": checkpoint.train_seed,
        "steps": checkpoint.train_steps,
    }
    with suppress(NotFound, StoreLocked):
        rows = store.query(_EARLIER, same_training).rows
    for checkpoint_id, path, train_steps, sha256, newest_there in rows:
        earlier = store.model_path(sha256).resolve()
        replaced = newest_there and path == checkpoint.path
        if earlier.is_file() and (replaced or _lies_beside(checkpoint_id, path, checkpoint.path)):
            then, now = (
                best_allowed(preferences(prepared.pool.infer(rollout, states)), states)
                for rollout in (replace(prepared.rollout, model=earlier), prepared.rollout)
            )
            return {
                "churn": (then != now).mean(),
                "churn_since": checkpoint_id,
                "churn_train_steps": checkpoint.train_steps - train_steps,
            }
    return {}


def _lies_beside(checkpoint_id: str, path: str, later: str) -> bool:
    """By its content, since another training may once have had a folder of that name."""
    with suppress(OSError, BadInput):
        beside = Path(path).parent.samefile(Path(later).parent)
        return beside and checkpoint_sha256(Path(path)) == checkpoint_id
    return False
