"""Gives any policy a memory, which starts afresh with each episode."""

import numpy as np

from evalsvc.agents.policy import Choice, Model, Policy, PolicyState
from evalsvc.spec.episode import Flags
from evalsvc.spec.signature import Arrays

CARRIED_INPUTS = ("memory", "previous_action", "previous_reward")


class RecurrentPolicy(Policy):
    """The model's `next_memory` is its next `memory`. All three inputs start as zeros."""

    def __init__(self, inner: Policy) -> None:
        super().__init__(inner.signature, inner.protocol)
        self._inner, self.stateless, self.deterministic = inner, False, inner.deterministic
        self._ports = {
            name: port for name, port in self.signature.inputs.items() if name in CARRIED_INPUTS
        }

    def begin(self, seed: int) -> PolicyState:
        state = self._inner.begin(seed)
        state.inputs |= {name: port.zeros() for name, port in self._ports.items()}
        return state

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        actions, outputs = await self._inner.decide(model, inputs, states)
        for state, memory in zip(states, outputs["next_memory"], strict=True):
            state.carried["memory"] = memory
        return actions, outputs

    def draw(self, state: PolicyState, best: int, mask: Flags | None) -> int:
        return self._inner.draw(state, best, mask)

    def observe(self, state: PolicyState, action: int, reward: float) -> None:
        self._inner.observe(state, action, reward)
        state.inputs["memory"] = state.carried["memory"]
        for name, value in (("previous_action", action), ("previous_reward", reward)):
            if port := self._ports.get(name):
                state.inputs[name] = np.full(port.shape, value, port.dtype)
