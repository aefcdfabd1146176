"""The family of policies, and the bandit that chooses between them (Badia et al. 2020)."""

import numpy as np
from evalsvc_trainer.r2d2.settings import RecurrentSettings
from scipy.special import expit

from evalsvc.spec.ngu import Arm

Window = list[tuple[int, float]]
"""One game's latest episodes: the arm that played, and its score."""


def describe_arms(settings: RecurrentSettings) -> tuple[Arm, ...]:
    count = settings.arms
    if count == 1:
        return (Arm(beta=settings.beta, gamma=settings.gamma),)
    inner = expit(10 * (2 * np.arange(1, count - 1) - (count - 2)) / max(count - 2, 1))
    betas = settings.beta * np.array([0, *inner, 1])

    def falling(arms: int) -> np.ndarray:
        return np.asarray(1 - np.geomspace(1 - settings.gamma, 1 - settings.gamma_end, arms))

    if (first := settings.gamma_start) is None:
        gammas = falling(count)
    else:  # Agent57 defines 32 arms; a smaller family takes evenly spaced ones
        early = settings.gamma + (first - settings.gamma) * expit(10 * (np.arange(1, 7) / 3 - 1))
        table = np.array([first, *early, settings.gamma, *falling(24)])
        gammas = table[np.linspace(0, 31, count).round().astype(int)]
    return tuple(Arm(beta=beta, gamma=gamma) for beta, gamma in zip(betas, gammas, strict=True))


def arm_scores(window: Window, arms: int, *, optimistic: bool) -> np.ndarray:
    """Mean scores, plus sqrt(1 / count) if optimistic. An untried arm is then best, else worst."""
    counts, totals = np.zeros(arms), np.zeros(arms)
    for arm, score in window:
        counts[arm] += 1
        totals[arm] += score
    tried = np.maximum(counts, 1)
    scores = totals / tried + optimistic / np.sqrt(tried)
    return np.where(counts > 0, scores, np.inf if optimistic else -np.inf)


def choose_arm(window: Window, settings: RecurrentSettings, rng: np.random.Generator) -> int:
    """For the next episode. The bandit first tries each arm once."""
    if settings.bandit and len(window) < min(settings.arms, settings.bandit_window):
        return len(window)
    if not settings.bandit or rng.random() < settings.bandit_epsilon:
        return int(rng.integers(settings.arms))
    return int(arm_scores(window, settings.arms, optimistic=True).argmax())


def best_arm(window: Window, arms: int) -> int:
    """The first of those with the best mean score."""
    return int(arm_scores(window, arms, optimistic=False).round(9).argmax())
