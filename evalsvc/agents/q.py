"""Plays the action with the best Q, or with the best lower tail of its predicted returns."""

import numpy as np

from evalsvc.agents.policy import NOISE_STREAM, Choice, Model, Policy, PolicyState, best_allowed
from evalsvc.analysis.distributions import cvar
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Signature


class QPolicy(Policy):
    def __init__(self, signature: Signature, protocol: Protocol) -> None:
        super().__init__(signature, protocol)
        if protocol.noisy:
            self.stateless = self.deterministic = False

    def begin(self, seed: int) -> PolicyState:
        state = super().begin(seed)
        self._draw_noise(state)
        return state

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        outputs, alpha = await self.outputs(model, inputs), self.protocol.cvar_alpha
        worth = cvar(outputs["distribution"], self.signature.head, alpha) if alpha else outputs["q"]
        return best_allowed(worth, inputs), outputs

    async def outputs(self, model: Model, inputs: Arrays) -> Arrays:
        """Where V is the mean of Q, it is the mean over the allowed actions."""
        outputs = await super().outputs(model, inputs)
        if "mask" not in inputs or "raw_advantage" in outputs:
            return outputs
        q, mask = outputs["q"], inputs["mask"]
        value = q.mean(axis=1, dtype=np.float64, keepdims=True, where=mask).astype(np.float32)
        return outputs | {"value": value, "advantage": q - value}

    def observe(self, state: PolicyState, action: int, reward: float) -> None:
        self._draw_noise(state)

    def _draw_noise(self, state: PolicyState) -> None:
        if self.protocol.noisy:
            shape = self.signature.inputs["noise"].shape
            draws = state.generator(NOISE_STREAM).standard_normal(shape, np.float32)
            state.inputs["noise"] = np.copysign(np.sqrt(np.abs(draws)), draws)


POLICY = QPolicy
