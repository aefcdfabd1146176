"""The overestimation gap: the predicted return less the realised return."""

from collections.abc import Callable

import numpy as np

from evalsvc.analysis.returns import missing_facts
from evalsvc.analysis.scores.intervals import Interval, ratio_interval
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import AnalysedEpisode, Flags
from evalsvc.spec.results.measurements import Gap

HOW_TO_STATE = {
    "gamma": "--gamma G",
    "reward_clip": "--reward-clip or --no-reward-clip",
    "life_loss_terminal": "--life-loss-terminal or --no-life-loss-terminal",
}


class GapTally:
    """Takes episodes one at a time, and keeps only their sums."""

    def __init__(self, facts: TrainingFacts) -> None:
        self._facts = facts
        self._missing: dict[str, None] = {}
        self._sums: list[tuple[float, float, int]] = []
        self._steps, self._predicts = 0, True

    def add(self, analysed: AnalysedEpisode) -> None:
        episode, kept = analysed.episode, analysed.in_gap
        self._missing |= dict.fromkeys(missing_facts(episode, self._facts))
        self._steps += episode.steps
        self._predicts = not np.isnan(episode.value[0])
        q_sum = episode.predicted_return[kept].sum(dtype=np.float64)
        self._sums.append((q_sum, analysed.mc_return[kept].sum(), int(kept.sum())))

    def result(self, distinct: Flags, interval: Callable[..., Interval] = ratio_interval) -> Gap:
        if not self._predicts:
            return _unknown("The agent predicts no return: it has no Q and no critic.", None)
        if self._facts.normalised_rewards:
            return _unknown("It learned Q in normalised rewards, which no return shares.", None)
        if self._facts.unknown_output:
            return _unknown(
                "A module with no weights follows the last layer, and Q is from before it. In a "
                'spec, set output_activation: "none" for an Identity, or the activation\'s name.',
                coverage=None,
            )
        if self._missing:
            return _unknown(
                f"The checkpoint does not state its {' or '.join(self._missing)}. "
                f"Give {', and '.join(HOW_TO_STATE[name] for name in self._missing)}.",
                coverage=None,
            )
        q, returns, kept = np.array(self._sums).T
        coverage = kept.sum() / self._steps
        counted = kept > 0
        if not counted.any():
            return _unknown(
                f"All {len(kept)} episodes stalled, or were cut off before any state's return was "
                "known. Allow longer episodes, or help it to serve.",
                coverage,
            )
        q, returns, kept, distinct = q[counted], returns[counted], kept[counted], distinct[counted]
        low, high = interval(q - returns, kept, distinct)
        return Gap(
            mean=(q - returns).sum() / kept.sum(),
            ci_low=low,
            ci_high=high,
            coverage=coverage,
            mean_q=q.sum() / kept.sum(),
            mean_return=returns.sum() / kept.sum(),
            null_reason=None,
            episodes_left_out=int((~counted).sum()),
        )


def _unknown(reason: str, coverage: float | None) -> Gap:
    return Gap(
        mean=None,
        ci_low=None,
        ci_high=None,
        coverage=coverage,
        mean_q=None,
        mean_return=None,
        null_reason=reason,
    )
