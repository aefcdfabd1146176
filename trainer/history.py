"""A run's tallies and curves so far. They are saved with its state, so a resumed run has all."""

import psutil
from evalsvc_trainer.method import Round
from pydantic import BaseModel

from evalsvc.spec.results.training_run import CurvePoint, SavedStep

CURVE_POINTS = 100
RECENT_EPISODES = 20


class History(BaseModel):
    step: int = 0
    updates: int = 0
    episodes: int = 0
    seconds: float = 0
    peak_ram_bytes: int = 0
    peak_vram_bytes: int | None = None
    recent_scores: list[float] = []
    checkpoints: list[SavedStep] = []
    curve: list[CurvePoint] = []
    # Since the last point of the curve
    score_sum: float = 0
    loss_sum: float = 0
    q_sum: float = 0
    epsilon: float | None = None

    @property
    def recent_return(self) -> float | None:
        return _mean(sum(self.recent_scores), len(self.recent_scores))

    def add(self, played: Round, seconds: float, total_steps: int) -> None:
        point_due = (
            played.end * CURVE_POINTS // total_steps > self.step * CURVE_POINTS // total_steps
        )
        self.step, self.seconds, self.epsilon = played.end, seconds, played.epsilon
        self.updates += played.updates
        self.episodes += len(played.scores)
        self.score_sum += sum(played.scores)
        self.loss_sum += played.loss_sum
        self.q_sum += played.q_sum
        self.recent_scores = [*self.recent_scores, *played.scores][-RECENT_EPISODES:]
        if point_due:
            self.add_point()

    def add_point(self) -> None:
        last = self.curve[-1] if self.curve else None
        step, updates, episodes, seconds = (
            (last.step, last.updates, last.episodes, last.wall_seconds) if last else (0, 0, 0, 0.0)
        )
        if step == self.step:
            return
        point = CurvePoint(
            step=self.step,
            updates=self.updates,
            episodes=self.episodes,
            wall_seconds=self.seconds,
            mean_return=_mean(self.score_sum, self.episodes - episodes),
            loss=_mean(self.loss_sum, self.updates - updates),
            mean_q=_mean(self.q_sum, self.updates - updates),
            epsilon=self.epsilon,
            steps_per_second=(self.step - step) / (self.seconds - seconds),
            ram_bytes=psutil.Process().memory_info().rss,
        )
        self.curve.append(point)
        self.score_sum = self.loss_sum = self.q_sum = 0


def _mean(total: float, count: int) -> float | None:
    return total / count if count else None
