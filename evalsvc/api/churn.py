"""Policy churn: how many greedy actions changed since the same training's previous checkpoint."""

from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from evalsvc.api.subject import Subject
from evalsvc.spec.errors import NotFound
from evalsvc.store.errors import StoreLocked

if TYPE_CHECKING:
    from evalsvc.api.evaluator import Evaluator

_EARLIER = """
SELECT c.checkpoint_id, c.path, c.train_steps, r.model_sha256
FROM runs r JOIN run_checkpoints c USING (run_id)
WHERE r.protocol_id = $protocol AND r.precision = $precision AND c.parameters = $parameters
    AND c.algorithm IS NOT DISTINCT FROM $algorithm AND c.train_seed IS NOT DISTINCT FROM $seed
    AND c.train_steps < $steps
ORDER BY c.train_steps DESC, r.created_at DESC
"""


def churn(evaluator: "Evaluator", subject: Subject, observations: NDArray[Any]) -> dict[str, Any]:
    """The churn fields of `Diagnostics`; none if the store has no earlier checkpoint."""
    checkpoint, rows = subject.agent.checkpoint, []
    same_training = {
        "protocol": subject.protocol.protocol_id,
        "precision": subject.model.precision,
        "parameters": checkpoint.parameters,
        "algorithm": checkpoint.algorithm,
        "seed": checkpoint.train_seed,
        "steps": checkpoint.train_steps,
    }
    with suppress(NotFound, StoreLocked):
        rows = evaluator.store.query(_EARLIER, same_training).rows
    for checkpoint_id, path, train_steps, sha256 in rows:
        earlier = evaluator.store.model_path(sha256).resolve()
        if PurePath(path).parent == PurePath(checkpoint.path).parent and earlier.is_file():
            then, now = (
                evaluator.players.infer(job, observations).outputs["q"].argmax(axis=1)
                for job in (replace(subject.job, model=earlier), subject.job)
            )
            return {
                "churn": (then != now).mean(),
                "churn_since": checkpoint_id,
                "churn_train_steps": checkpoint.train_steps - train_steps,
            }
    return {}
