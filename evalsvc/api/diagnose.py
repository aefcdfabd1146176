"""A run's diagnostics and findings, gathered while its episodes stream past."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from evalsvc.analysis.calibration import Calibration
from evalsvc.analysis.diagnostics import StateTotals
from evalsvc.analysis.findings import Symptoms, findings
from evalsvc.spec.diagnostics import Diagnostics, Finding
from evalsvc.spec.episode import AnalysedEpisode
from evalsvc.spec.run import EpisodeSummary, Gap, Score

if TYPE_CHECKING:
    from evalsvc.api.evaluator import Evaluator, Subject


class Diagnosis:
    def __init__(self, subject: "Subject") -> None:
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
        score: Score,
        gap: Gap,
        episodes: Sequence[EpisodeSummary],
    ) -> tuple[Diagnostics, tuple[Finding, ...]]:
        subject, totals = self._subject, self._totals
        diagnostics = Diagnostics(
            action_gap_mean=totals.action_gap.value,
            td_error_mean_abs=totals.td_error.value,
            top_action_share=totals.top_action_share,
            max_q=totals.max_q,
            **self._calibration.figures(returns_known=gap.mean is not None),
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
        )
        return diagnostics, findings(symptoms)
