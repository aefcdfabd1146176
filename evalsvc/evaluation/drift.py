"""How far a planner's predictions drift from the game, as its model replays what was played."""

from collections.abc import Sequence
from typing import Any

from evalsvc.analysis.diagnostics.drift import drift_figures, what_followed
from evalsvc.evaluation.play import episodes, sample_states
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.spec.signature import concatenate


def model_drift(prepared: PreparedAgent, played: Sequence[EpisodeSummary]) -> dict[str, Any]:
    """The fields of `Diagnostics` that describe a learned model; none for other agents."""
    if prepared.model.search is None:
        return {}
    tails = {episode.seed: episode.tail_return for episode in played}
    states, facts = sample_states(prepared, list(tails)), prepared.agent.training
    seeds = list(dict.fromkeys(states.seeds.tolist()))
    real = concatenate(
        [
            what_followed(one, states.steps[states.seeds == one.seed], facts, tails[one.seed])
            for one in episodes(prepared, seeds)
        ]
    )
    inputs = prepared.rollout.signature.completed(states.inputs)
    return drift_figures(
        prepared.pool.call("unroll", prepared.rollout, inputs, real["action"]), real
    )
