"""One replay for every algorithm. Each frame is kept once; stacks and returns are made on demand.

Games take turns: step s belongs to game s % games, lies in slot s % capacity, and that game's next
step is s + games.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from evalsvc_trainer.cuda import upload
from evalsvc_trainer.dqn.priorities import Slots
from numpy.typing import NDArray
from torch import Tensor

from evalsvc.spec.network import Observation


@dataclass(frozen=True, slots=True)
class Transitions:
    observation: Tensor  # [B, *shape]
    action: NDArray[np.int64]
    reward: NDArray[np.float32]  # discounted over up to n steps
    discount: NDArray[np.float32]  # of the value of `next_observation`; 0 after a terminal
    next_observation: Tensor
    next_mask: NDArray[np.bool_] | None = None  # [B, A], the actions that it allows


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    observation: Observation
    stack: int
    """Above 1, an observation is its game's last frames, padded with the episode's first."""
    size: int
    games: int
    n_step: int
    gamma: float
    masked_actions: int = 0
    """The width of the masks to keep, if any."""

    @property
    def capacity(self) -> int:
        """`size` steps, with room for the frames before them and the steps after them."""
        return (-(-self.size // self.games) + self.stack + self.n_step) * self.games

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.observation.shape[1:] if self.stack > 1 else self.observation.shape

    @property
    def frame_bytes(self) -> int:
        return int(np.prod(self.frame_shape)) * np.dtype(self.observation.dtype).itemsize

    @property
    def total_bytes(self) -> int:
        return self.capacity * (self.frame_bytes + STEP.itemsize + self.masked_actions)


STEP = np.dtype(
    [("action", "i4"), ("reward", "f4"), ("terminal", "?"), ("truncated", "?"), ("age", "u1")],
    align=True,
)
"""`age` counts the earlier frames of the same episode that the step's stack reaches."""


class ReplayBuffer:
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.capacity = layout.capacity
        self.count = 0
        dtype = getattr(torch, layout.observation.dtype)
        # Untouched pages cost no memory, so a replay grows as it fills.
        self._frames = torch.empty(self.capacity, *layout.frame_shape, dtype=dtype, device=device)
        self._waiting_frames: dict[int, NDArray[Any]] = {}  # by slot, not yet on the GPU
        self._steps = np.zeros(self.capacity, STEP)
        self._next_masks = np.zeros((self.capacity, layout.masked_actions), np.bool_)
        self._last_observations: dict[int, Tensor] = {}  # of truncated episodes, by slot
        self._powers = layout.gamma ** np.arange(layout.n_step + 1)

    def start(self, observations: NDArray[Any]) -> None:
        """Take each game's first observation."""
        self._keep_frames(np.arange(self.layout.games), observations)

    def add(
        self,
        *,
        action: NDArray[np.int64],
        reward: NDArray[np.float64],
        terminal: NDArray[np.bool_],
        restarted: NDArray[np.bool_],
        last_observations: dict[int, NDArray[Any]],
        next_observations: NDArray[Any],
        next_masks: NDArray[np.bool_] | None = None,
    ) -> None:
        """The next steps, at most one for each game.

        `terminal` cuts the value, and `restarted` says that the next observation begins a new
        episode. An episode that restarts with no terminal was truncated: `last_observations` has
        what it ended on, by row. `next_masks` are from before any restart.
        """
        steps = self._steps
        slots = (self.count + np.arange(len(action))) % self.capacity
        for slot in slots[steps["truncated"][slots]]:
            del self._last_observations[slot]
        truncated = restarted & ~terminal
        for row in np.flatnonzero(truncated):
            self._last_observations[int(slots[row])] = torch.tensor(last_observations[int(row)])
        steps["action"][slots], steps["reward"][slots] = action, reward
        steps["terminal"][slots], steps["truncated"][slots] = terminal, truncated
        if next_masks is not None:
            self._next_masks[slots] = next_masks
        following = (slots + self.layout.games) % self.capacity
        age = np.minimum(steps["age"][slots] + 1, self.layout.stack - 1)
        steps["age"][following] = np.where(restarted, 0, age)
        self._keep_frames(following, next_observations)
        self.count += len(action)

    def flush(self) -> None:
        """Send new frames to the GPU in one copy. `add` never touches it, so it never waits."""
        if waiting := self._waiting_frames:
            device = self._frames.device
            frames = upload(np.stack(list(waiting.values())), device)
            self._frames.index_copy_(0, upload(np.array(list(waiting)), device), frames)
            waiting.clear()

    def frames(self) -> NDArray[Any]:
        """All that are kept."""
        self.flush()
        return self._frames[: self.count + self.layout.games].cpu().numpy()

    def ready(self) -> range:
        """The steps whose stacks are still whole and whose n-step returns are known."""
        end = max(0, self.count - (self.layout.n_step - 1) * self.layout.games)
        return range(max(0, end - self.layout.size), end)

    def slots(self, steps: range) -> Slots:
        return np.arange(steps.start, steps.stop) % self.capacity

    def sample(self, rng: np.random.Generator, batches: int, size: int) -> Slots:
        ready = self.ready()
        return rng.integers(ready.start, ready.stop, (batches, size)) % self.capacity

    def transitions(self, slots: Slots) -> Transitions:
        self.flush()
        games, n_step = self.layout.games, self.layout.n_step
        window = self._steps.take(slots[:, None] + games * np.arange(n_step), mode="wrap")
        stops = window["terminal"] | window["truncated"]
        stops[:, -1] = True
        length = stops.argmax(axis=1) + 1
        counted = np.arange(n_step) < length[:, None]
        reward = (np.where(counted, window["reward"], 0) * self._powers[:-1]).sum(axis=1)
        last_slots = (slots + games * (length - 1)) % self.capacity
        last = self._steps.take(last_slots)
        next_observation = self._observations((last_slots + games) % self.capacity)
        if len(rows := np.flatnonzero(last["truncated"])):
            ends = torch.stack([self._last_observations[slot] for slot in last_slots[rows]])
            next_observation[torch.from_numpy(rows)] = ends.to(next_observation.device)
        return Transitions(
            self._observations(slots),
            window["action"][:, 0].astype(np.int64),
            reward.astype(np.float32),
            np.where(last["terminal"], 0, self._powers[length]).astype(np.float32),
            next_observation,
            self._next_masks[last_slots] if self.layout.masked_actions else None,
        )

    def state(self) -> dict[str, Any]:
        used = len(frames := self.frames())
        return {
            "count": self.count,
            # By way of numpy, because torch saves all the storage behind a slice.
            "frames": torch.from_numpy(frames),
            "steps": torch.from_numpy(self._steps[:used].view(np.uint8)),
            "last_observations": self._last_observations,
            "next_masks": torch.from_numpy(self._next_masks[:used]),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._waiting_frames.clear()
        used = len(state["frames"])
        self.count = state["count"]
        self._frames[:used] = state["frames"]
        self._steps[:used] = state["steps"].numpy().view(STEP)
        if self.layout.masked_actions:
            self._next_masks[:used] = state["next_masks"].numpy()
        self._last_observations = {
            slot: observation.clone() for slot, observation in state["last_observations"].items()
        }

    def _keep_frames(self, slots: Slots, observations: NDArray[Any]) -> None:
        frames = observations[:, -1] if self.layout.stack > 1 else observations
        if self._frames.is_cuda:
            self._waiting_frames.update(zip(slots.tolist(), frames.copy(), strict=True))
        else:
            self._frames.numpy()[slots] = frames

    def _observations(self, slots: Slots) -> Tensor:
        stack = self.layout.stack
        if stack == 1:
            return self._gather(slots)
        back = np.minimum(np.arange(stack)[::-1, None], self._steps["age"][slots])
        planes = self._gather(((slots - back * self.layout.games) % self.capacity).ravel())
        planes = planes.view(stack, len(slots), *self.layout.frame_shape)
        if planes.is_cuda:
            return planes.transpose(0, 1)
        # Convolutions want channels last, and OpenCV interleaves bytes far faster than torch.
        merged = cv2.merge(list(planes.view(stack, len(slots), -1).numpy()))
        return torch.from_numpy(merged).view(*planes.shape[1:], stack).movedim(-1, 1)

    def _gather(self, slots: Slots) -> Tensor:
        return self._frames.index_select(0, upload(slots, self._frames.device))
