"""Judges readings of one set of weights by how they play and how well they predict."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evalsvc.analysis.returns import td_errors
from evalsvc.spec.agent import TrainingFacts
from evalsvc.spec.episode import Episode
from evalsvc.spec.results.inspection import TriedReading

GAMMAS = (0.9, 0.95, 0.98, 0.99, 0.995, 0.999)
BELLMAN_STEPS = 10
"""Over one step, a flat Q looks more consistent than a true one."""
_REACHES = (10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1000.0)
SUPPORTS = tuple(ends for r in _REACHES for ends in ((-r, r), (0.0, r), (-r, 0.0)))
DEPARTURE_COST = 1.25
"""By this factor a departure from standard must lower the Bellman error: ReLU and leaky ReLU, for
one, differ by less than episodes do."""


def bellman_error(episodes: Sequence[Episode], facts: TrainingFacts) -> float:
    """Mean |ten steps' rewards + discounted Q after them - Q|; with no gamma, for the best one."""

    def mean_error(gamma: float) -> float:
        guess, errors = facts.model_copy(update={"gamma": gamma}), []
        for episode in episodes:
            backwards = np.nan_to_num(td_errors(episode, guess))[::-1]
            errors.append(
                np.convolve(backwards, gamma ** np.arange(BELLMAN_STEPS))[: episode.steps]
            )
        return float(np.abs(np.concatenate(errors)).mean())

    return min(map(mean_error, GAMMAS if facts.gamma is None else (facts.gamma,)))


def best_support(
    episodes: Sequence[Episode], facts: TrainingFacts, played: tuple[float, float]
) -> tuple[float, tuple[float, float]]:
    """The least Bellman error over the usual supports, and its support.

    Moving the support moves every Q alike and changes no action, so nothing is played again.
    """

    def moved(episode: Episode, low: float, high: float) -> Episode:
        share = (episode.preferences - played[0]) / (played[1] - played[0])
        return replace(episode, q=(low + share * (high - low)).astype(np.float32))

    return min(
        (bellman_error([moved(episode, *ends) for episode in episodes], facts), ends)
        for ends in SUPPORTS
    )


def rank(readings: Sequence[TriedReading]) -> list[TriedReading]:
    """Best score first; among scores too close to call, least Bellman error first."""
    rest, ranked = sorted(readings, key=lambda reading: -reading.score), []
    spread = rest[0].score - float(np.median([reading.score for reading in rest]))
    while rest:
        scores = rest[0].scores
        noise = 2 * np.std(scores) / np.sqrt(len(scores))
        floor = rest[0].score - np.clip(noise, 0.05 * spread, 0.25 * spread)
        level = [reading for reading in rest if reading.score >= floor]
        ranked += sorted(level, key=lambda r: r.bellman_error * DEPARTURE_COST**r.departures)
        rest = rest[len(level) :]
    return ranked
