"""A run's diagnostics and findings, gathered while its episodes stream past."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from evalsvc import __version__
from evalsvc.analysis.calibration import Calibration
from evalsvc.analysis.diagnostics import StateTotals
from evalsvc.analysis.findings import Symptoms, findings
from evalsvc.api.churn import churn
from evalsvc.api.random_play import fixed_probes, random_score
from evalsvc.api.subject import Subject
from evalsvc.api.unit_figures import unit_figures
from evalsvc.spec.diagnostics import Diagnostics, Finding
from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.files import atomic_path
from evalsvc.spec.run import EpisodeSummary, Gap, Score

if TYPE_CHECKING:
    from evalsvc.api.evaluator import Evaluator


class Diagnosis:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._totals = StateTotals(subject.agent.actions)
        self._calibration = Calibration(subject.model.head)

    def add(self, analysed: AnalysedEpisode) -> None:
        self._totals.add(analysed)
        self._calibration.add(analysed)

    def finish(
        self,
        evaluator: "Evaluator",
        seeds: Sequence[int],
        own_states: NDArray[Any],
        score: Score,
        gap: Gap,
        episodes: Sequence[EpisodeSummary],
    ) -> tuple[Diagnostics, tuple[Finding, ...]]:
        subject, totals = self._subject, self._totals
        if subject.options.diagnostics:
            probes = fixed_probes(subject)
            probed = self._probe(evaluator, probes, score) | churn(evaluator, subject, probes)
        else:
            probed = self._probe_own_play(evaluator, seeds, own_states, score)
        random_margin = probed.pop("random_margin")
        diagnostics = Diagnostics(
            action_gap_mean=totals.action_gap.value,
            td_error_mean_abs=totals.td_error.value,
            top_action_share=totals.top_action_share,
            max_q=totals.max_q,
            **self._calibration.figures(returns_known=gap.mean is not None),
            **probed,
        )
        symptoms = Symptoms(
            protocol=subject.protocol,
            training=subject.agent.training,
            head=subject.model.head,
            action_names=subject.action_names,
            episodes=episodes,
            score=score,
            gap=gap,
            totals=totals,
            diagnostics=diagnostics,
            random_margin=random_margin,
        )
        return diagnostics, findings(symptoms)

    def _probe(self, evaluator: "Evaluator", probes: NDArray[Any], score: Score) -> dict[str, Any]:
        """The figures that need the model or the game again."""
        subject = self._subject
        random, margin = random_score(subject, score)
        return {
            "random_score": random,
            "random_margin": margin,
            "probe_set": "fixed" if subject.options.diagnostics else "play",
            "probe_states": len({probe.tobytes() for probe in probes}),
            **unit_figures(evaluator.players, subject.job, probes),
        }

    def _probe_own_play(
        self, evaluator: "Evaluator", seeds: Sequence[int], states: NDArray[Any], score: Score
    ) -> dict[str, Any]:
        """Kept with the episodes, so that a repeated run pays nothing."""
        subject = self._subject
        key = hashlib.sha256(f"{__version__} {list(seeds)}".encode()).hexdigest()
        path = subject.folder / f"probed-{key}.json"
        if not subject.options.no_cache:
            with suppress(OSError, ValueError):
                return dict(json.loads(path.read_bytes()))
        probed = self._probe(evaluator, states, score)
        with suppress(OSError), atomic_path(path, durable=False) as partial:
            partial.write_text(json.dumps(probed))
        return probed
