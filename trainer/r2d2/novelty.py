"""The intrinsic reward while training, when its statistics still run."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from evalsvc_trainer.cuda import upload
from evalsvc_trainer.dqn.priorities import Slots
from torch import Tensor

from evalsvc.agents.ngu import NO_EMBEDDINGS, episodic_reward, visit
from evalsvc.networks.recurrent import NguModule
from evalsvc.spec.episode import Floats
from evalsvc.spec.ngu import MAX_MODULATOR, NoveltyStatistics
from evalsvc.spec.signature import Arrays

SMALLEST_DIVISOR = 1e-12


@dataclass
class Moments:
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    """The sum of squared deviations."""

    @property
    def std(self) -> float:
        return float((self.squares / max(self.count, 1)) ** 0.5)

    def add(self, values: Floats, window: int) -> None:
        """Earlier values fade, so that together they weigh no more than `window` new ones."""
        if self.count > window:
            self.count, self.squares = window, self.squares * window / self.count
        if len(values):
            before = values.astype(np.float64) - self.mean
            self.count += len(values)
            self.mean += float(before.sum()) / self.count
            self.squares += max(float(before @ (values - self.mean)), 0)


class Novelty:
    def __init__(self, network: NguModule, games: int, window: int) -> None:
        self._network, self._embeddings = network, [NO_EMBEDDINGS] * games
        self._distances, self._errors = Moments(), Moments()
        self._window = window

    def statistics(self) -> NoveltyStatistics:
        """Unchecked, so that a run that diverges is found by its loss."""
        return NoveltyStatistics.model_construct(
            mean_distance=max(self._distances.mean, SMALLEST_DIVISOR),
            error_mean=self._errors.mean,
            error_std=max(self._errors.std, SMALLEST_DIVISOR),
        )

    def forget(self, game: int) -> None:
        self._embeddings[game] = NO_EMBEDDINGS

    def rewards(self, games: Slots, observations: Tensor) -> tuple[Floats, Floats]:
        """For being in these states: the episodic reward, and that times RND's modulator."""
        network, spec = self._network, self._network.spec
        rewards = np.full(len(games), spec.intrinsic_scale, np.float32)
        if spec.episodic:
            nearest = []
            embeddings = network.embedder(observations).cpu().numpy()
            for game, embedding in zip(games.tolist(), embeddings, strict=True):
                distances, self._embeddings[game] = visit(self._embeddings[game], embedding)
                nearest.append(distances)
            self._distances.add(np.concatenate(nearest), self._window)
            mean = self.statistics().mean_distance
            rewards *= [episodic_reward(distances / mean) for distances in nearest]
        if not spec.rnd:
            return rewards, rewards
        errors = network.rnd_error(observations).cpu().numpy()
        self._errors.add(errors, self._window)
        return rewards, rewards * self._modulator(errors)

    @torch.no_grad()
    def refresh(self, rows: Arrays) -> None:
        """Give replayed rows [T, B] the modulator that their states would get now."""
        observations = upload(rows["observation"][:-1], self._network.levels.device)
        errors = self._network.rnd_error(observations.flatten(0, 1)).cpu().numpy()
        modulator = self._modulator(errors).reshape(observations.shape[:2])
        rows["previous_intrinsic_reward"][1:] = rows["episodic_reward"][1:] * modulator

    def state(self) -> dict[str, Any]:
        return {
            "embeddings": [torch.tensor(embeddings) for embeddings in self._embeddings],
            "moments": [astuple(self._distances), astuple(self._errors)],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._embeddings = [embeddings.numpy().copy() for embeddings in state["embeddings"]]
        self._distances, self._errors = (Moments(*saved) for saved in state["moments"])

    def _modulator(self, errors: Floats) -> Floats:
        now = self.statistics()
        return np.asarray(1 + (errors - now.error_mean) / now.error_std).clip(1, MAX_MODULATOR)
