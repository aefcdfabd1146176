"""A run's diagnostics and findings, gathered while its episodes stream past."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

from evalsvc.analysis.diagnostics.calibration import Calibration
from evalsvc.analysis.diagnostics.drift import drift_figures, what_followed
from evalsvc.analysis.diagnostics.findings import Symptoms, findings
from evalsvc.analysis.diagnostics.totals import StateTotals
from evalsvc.evaluation.churn import churn
from evalsvc.evaluation.play import episodes, sample_states
from evalsvc.evaluation.prepared import PreparedAgent
from evalsvc.evaluation.random_play import fixed_states, random_score
from evalsvc.evaluation.unit_figures import unit_figures
from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.results.diagnostics import Diagnostics, Finding
from evalsvc.spec.results.measurements import Gap
from evalsvc.spec.results.run import EpisodeSummary
from evalsvc.spec.results.score import Score
from evalsvc.spec.signature import Arrays, concatenate, split
from evalsvc.store.store import Store
from evalsvc.system.files import read_cached, write_cached


class Diagnosis:
    def __init__(self, prepared: PreparedAgent) -> None:
        self._prepared = prepared
        self._totals = StateTotals(prepared.agent.actions)
        self._calibration = Calibration(prepared.model.head)

    def add(self, analysed: AnalysedEpisode) -> None:
        self._totals.add(analysed)
        self._calibration.add(analysed)

    def finish(
        self,
        store: Store,
        seeds: Sequence[int],
        own_states: Arrays,
        score: Score,
        gap: Gap,
        episodes: Sequence[EpisodeSummary],
    ) -> tuple[Diagnostics, tuple[Finding, ...]]:
        prepared, totals = self._prepared, self._totals
        if prepared.options.diagnostics:
            states = fixed_states(prepared)
            probed = self._probe(states, score) | churn(prepared, store, states)
        else:
            probed = self._probe_own_play(seeds, own_states, score)
        random_margin = probed.pop("random_margin")
        diagnostics = Diagnostics(
            action_gap_mean=totals.action_gap.value,
            td_error_mean_abs=totals.td_error.value,
            top_action_share=totals.top_action_share,
            max_q=totals.max_q if math.isfinite(totals.max_q) else None,
            policy_entropy=totals.entropy.value,
            **self._calibration.figures(returns_known=gap.mean is not None),
            **_model_drift(prepared, episodes),
            **probed,
        )
        symptoms = Symptoms(
            protocol=prepared.protocol,
            training=prepared.agent.training,
            head=prepared.model.head,
            action_names=prepared.env.action_names,
            episodes=episodes,
            score=score,
            gap=gap,
            totals=totals,
            diagnostics=diagnostics,
            random_margin=random_margin,
        )
        return diagnostics, findings(symptoms)

    def _probe(self, states: Arrays, score: Score) -> dict[str, Any]:
        """The figures that need the model or the game again."""
        prepared = self._prepared
        random, margin = random_score(prepared, score)
        return {
            "random_score": random,
            "random_margin": margin,
            "probe_set": "fixed" if prepared.options.diagnostics else "play",
            "probe_states": len(
                {b"".join(array.tobytes() for array in one.values()) for one in split(states, 1)}
            ),
            **unit_figures(prepared.pool, prepared.rollout, states),
        }

    def _probe_own_play(self, seeds: Sequence[int], states: Arrays, score: Score) -> dict[str, Any]:
        """Kept with the episodes, so that a repeated run pays nothing."""
        prepared = self._prepared
        key = hashlib.sha256(str(list(seeds)).encode()).hexdigest()
        path = prepared.folder / f"probed-{key}"
        if not prepared.options.no_cache and (kept := read_cached(path)):
            return dict(json.loads(kept))
        probed = self._probe(states, score)
        write_cached(path, json.dumps(probed).encode())
        return probed


def _model_drift(prepared: PreparedAgent, played: Sequence[EpisodeSummary]) -> dict[str, Any]:
    """How far a planner's predictions drift from the game, as its model replays what was played."""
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
