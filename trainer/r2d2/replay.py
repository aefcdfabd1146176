"""Replay of sequences. Each observation is kept once, however many sequences hold it.

Each game fills a ring of rows. A row is an observation with the step that led to it, so an episode
of n steps takes n + 1 rows. A sequence is named by the slot of the first row that it trains on.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from evalsvc_trainer.dqn import hardware
from evalsvc_trainer.dqn.priorities import Priorities, Slots
from evalsvc_trainer.r2d2.settings import RecurrentSettings
from numpy.typing import NDArray

from evalsvc.spec.network import Network
from evalsvc.spec.signature import Arrays

COLUMNS = {
    "previous_action": np.int64,
    "previous_reward": np.float32,
    "previous_intrinsic_reward": np.float32,
    "episodic_reward": np.float32,  # that reward without its modulator
    "probability": np.float32,  # with which the previous action was played
    "terminal": np.bool_,
    "age": np.int64,  # steps since the episode began
    "arm": np.int64,
}


class Sequences(NamedTuple):
    """Where a sequence reaches past its episode's first or last row, that row is repeated."""

    rows: Arrays  # each [burn_in + T + 1, B, ...]: `observation`, `mask` and COLUMNS
    burn_in: int
    memory: NDArray[np.float32]  # [B, M], the actor's from before the first row
    valid: NDArray[np.bool_]  # [T, B], the step happened


class SequenceReplay:
    def __init__(self, settings: RecurrentSettings, spec: Network, stack: int) -> None:
        self._settings, self._stack = settings, stack
        self._span = settings.sequence_length + settings.n_step
        self._reach = settings.burn_in + stack - 1  # rows before its start that a sequence reads
        wanted = min(settings.replay_size, 2 * settings.steps)
        self._length = -(-wanted // settings.games) + 2 * (self._reach + self._span + 1)
        slots, observation = settings.games * self._length, spec.observation
        frame = np.zeros(observation.shape[stack > 1 :], observation.dtype)
        hardware.replay_device(slots * frame.nbytes, torch.device("cpu"))  # refuses too much
        self._frames = np.zeros((slots, *frame.shape), frame.dtype)
        self._columns: Arrays = {name: np.zeros(slots, dtype) for name, dtype in COLUMNS.items()}
        self._columns["mask"] = np.zeros((slots, spec.actions), np.bool_)
        self._written = np.zeros(settings.games, np.int64)
        self._memories: dict[int, NDArray[np.float32]] = {}
        self._no_memory = np.zeros(spec.memory_size, np.float32)
        self._changes: dict[int, bool] = {}  # whether each slot now starts a whole sequence
        self.priorities = Priorities(slots, settings.priority_alpha * settings.prioritised)

    def add(self, games: Slots, rows: Arrays, ended: NDArray[np.bool_]) -> None:
        """One row for each of `games`. `rows` also has the `memory` with which it will be met."""
        settings, stride = self._settings, self._settings.stride
        slots = self._slot(games, self._written[games])
        self._written[games] += 1
        self._frames[slots] = rows["observation"][:, -1] if self._stack > 1 else rows["observation"]
        for name, column in self._columns.items():
            column[slots] = rows[name]
        for spoiled in self._moved(slots, self._reach).tolist():
            self._changes[spoiled] = False
            self._memories.pop(spoiled, None)
        ages = rows["age"]
        if settings.stored_state:
            for row in np.flatnonzero((ages + settings.burn_in) % stride == 0):
                start = int(self._moved(slots[row], settings.burn_in))
                self._memories[start] = rows["memory"][row].copy()
        for row in np.flatnonzero(ended | ((ages - self._span) % stride == 0)):
            age = int(ages[row])
            first = max(0, -(-(age - self._span) // stride) * stride)
            for start in range(first, age if ended[row] else age - self._span + 1, stride):
                self._changes[int(self._moved(slots[row], start - age))] = True

    def flush(self) -> None:
        """Let sampling know of the rows that were added."""
        slots = np.array(list(self._changes), np.int64)
        whole = np.array(list(self._changes.values()), np.bool_)
        self.priorities.evict(slots[~whole])
        self.priorities.admit(slots[whole])
        self._changes.clear()

    def sequences(self, starts: Slots) -> Sequences:
        ages, first_age = self._columns["age"], self._columns["age"][starts]
        ahead = np.arange(1, self._span + 1)[:, None]
        valid = np.logical_and.accumulate(ages[self._moved(starts, ahead)] == first_age + ahead)
        steps = valid.sum(axis=0)
        burn_in = self._settings.burn_in if first_age.any() and self._no_memory.size else 0
        offsets = np.arange(-burn_in, steps.max() + 1)[:, None].clip(-first_age, steps)
        slots = self._moved(starts, offsets)
        rows = {name: column[slots] for name, column in self._columns.items()}
        if self._stack > 1:
            back = np.minimum(np.arange(self._stack)[::-1], rows["age"][..., None])
            slots = self._moved(slots[..., None], -back)
        memory = np.array([self._memories.get(start, self._no_memory) for start in starts.tolist()])
        memory[first_age == 0] = 0
        rows["observation"] = self._frames[slots]
        return Sequences(rows, burn_in, memory, valid[: steps.max()])

    def frames(self) -> NDArray[Any]:
        """All that are kept."""
        return np.concatenate(self._filled(self._frames))

    def state(self) -> dict[str, Any]:
        memories = np.array(list(self._memories.values()), np.float32)
        return {
            "written": self._written.tolist(),
            "arrays": [torch.from_numpy(array) for array in self._arrays()],
            "starts": list(self._memories),
            "memories": torch.from_numpy(memories),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._written[:] = state["written"]
        for ours, saved in zip(self._arrays(), state["arrays"], strict=True):
            ours[...] = saved.numpy()
        self._memories = dict(zip(state["starts"], state["memories"].numpy().copy(), strict=True))
        self._changes.clear()

    def _arrays(self) -> list[NDArray[Any]]:
        whole = [self.priorities.sums, self.priorities.highest, *self._columns.values()]
        return whole + self._filled(self._frames)

    def _filled(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        rings = np.split(array, len(self._written))
        return [ring[:count] for ring, count in zip(rings, self._written, strict=True)]

    def _slot(self, games: Any, row: Any) -> Slots:
        return np.asarray(games * self._length + row % self._length)

    def _moved(self, slots: Any, by: Any) -> Slots:
        return self._slot(slots // self._length, slots + by)
