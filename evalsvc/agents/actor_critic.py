"""Plays a policy's likeliest action, or draws one from it by the episode's seed."""

import numpy as np
from numpy.typing import NDArray

from evalsvc.agents.policy import SAMPLE_STREAM, Choice, Model, Policy, PolicyState
from evalsvc.spec.episode import Flags, Floats
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Signature


class ActorCriticPolicy(Policy):
    """The model gives `logits`, their softmax `policy`, and `value` if it has a critic."""

    def __init__(self, signature: Signature, protocol: Protocol) -> None:
        super().__init__(signature, protocol)
        if protocol.sample:
            self.stateless = self.deterministic = False

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        outputs = await self.outputs(model, inputs)
        policy = outputs["policy"]
        return sampled(policy, states) if self.protocol.sample else policy.argmax(axis=1), outputs

    async def outputs(self, model: Model, inputs: Arrays) -> Arrays:
        outputs = await super().outputs(model, inputs)
        if "mask" in inputs:
            return outputs | {"policy": masked_policy(outputs["logits"], inputs["mask"])}
        return outputs


def masked_policy(logits: Floats, mask: Flags) -> Floats:
    """From the logits, since every allowed action's probability may have underflowed to 0."""
    allowed = np.where(mask, logits.astype(np.float64), -np.inf)
    weights = np.exp(allowed - allowed.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def sampled(policy: Floats, states: list[PolicyState]) -> NDArray[np.intp]:
    """One action for each row, from its own episode's stream; never one of probability 0."""
    draws = np.array([[state.generator(SAMPLE_STREAM).random()] for state in states])
    below = policy.cumsum(axis=1, dtype=np.float64)
    return np.asarray((below <= draws * below[:, -1:]).sum(axis=1))


POLICY = ActorCriticPolicy
