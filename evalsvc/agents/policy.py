"""The one interface through which every kind of agent plays."""

import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evalsvc.spec.episode import Flags
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import MAIN_GRAPH, Arrays, Signature, only_allowed

EXPLORATION_STREAM, NOISE_STREAM, SAMPLE_STREAM = 1, 2, 3
Choice = tuple[NDArray[np.intp], Arrays]
"""The best action of each state, and the outputs that lie behind it."""


class Model(typing.Protocol):
    async def run(self, inputs: Arrays, graph: str = MAIN_GRAPH) -> Arrays:
        """The worker plays other episodes while this is awaited."""


@dataclass(slots=True)
class PolicyState:
    """All that a policy keeps of one episode."""

    seed: int
    inputs: Arrays = field(default_factory=dict)
    """What it adds to the game's inputs for the coming decision."""
    carried: Arrays = field(default_factory=dict)
    """Anything else that it takes from one call to the next."""
    as_given: Callable[[], typing.Any] | None = None
    """While a game is in play: its observation, before it was rounded for a model."""
    _streams: dict[int, np.random.Generator] = field(default_factory=dict)

    def generator(self, stream: int) -> np.random.Generator:
        """The episode's own, so that no draw depends on what else is being played."""
        if stream not in self._streams:
            self._streams[stream] = np.random.default_rng([self.seed, stream])
        return self._streams[stream]


class Policy(ABC):
    """It never changes once made: each episode's memory is in its `PolicyState`."""

    stateless: bool
    """The observation alone decides the choice, so a choice may be remembered by observation."""
    deterministic: bool
    """The seed decides nothing here, so equal starts give equal episodes."""
    one_at_a_time = False
    """It may keep state outside `PolicyState`, so a worker must not interleave its episodes."""

    def __init__(self, signature: Signature, protocol: Protocol) -> None:
        self.signature, self.protocol = signature, protocol
        self.stateless = not protocol.action_mask
        self.deterministic = not protocol.epsilon

    def begin(self, seed: int) -> PolicyState:
        return PolicyState(seed)

    @abstractmethod
    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        """For a batch of episodes. It may call any of the model's graphs, any number of times.

        `inputs` are the main graph's, and `mask` where the game forbids some actions.
        """

    def draw(self, state: PolicyState, best: int, mask: Flags | None) -> int:
        """The action to play. Asked only of a policy that is not deterministic."""
        generator, epsilon = state.generator(EXPLORATION_STREAM), self.protocol.epsilon
        if not epsilon or generator.random() >= epsilon:
            return best
        if mask is None:
            return int(generator.integers(self.signature.actions))
        return int(generator.choice(np.flatnonzero(mask)))

    def observe(self, state: PolicyState, action: int, reward: float) -> None:  # noqa: B027
        """Told what was played, and what it paid. Asked only of a policy that is not stateless."""

    async def outputs(self, model: Model, inputs: Arrays) -> Arrays:
        """The main graph's."""
        return await model.run(self.signature.completed(inputs))


def best_allowed(preferences: NDArray[np.floating], inputs: Arrays) -> NDArray[np.intp]:
    """The first of the most preferred actions that the mask, if any, allows."""
    return np.asarray(only_allowed(preferences, inputs.get("mask")).argmax(axis=1))
