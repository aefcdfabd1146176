"""Plays by a tree search over its model of the game, or at 0 simulations by its policy head."""

import logging
from functools import cache, partial
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from evalsvc.agents.actor_critic import ActorCriticPolicy, sampled
from evalsvc.agents.policy import Choice, Model, PolicyState
from evalsvc.spec.muzero import DYNAMICS_GRAPH
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Signature, batch_length
from evalsvc.system.errors import BadInput

log = logging.getLogger("evalsvc")


class SearchPolicy(ActorCriticPolicy):
    """What it records is the search's policy and value, in place of the network's."""

    def __init__(self, signature: Signature, protocol: Protocol) -> None:
        super().__init__(signature, protocol)
        if signature.search is None:
            raise BadInput("The model does not say how it searches. Export it again.")
        self._search = signature.search
        if protocol.simulations:
            _suggest_numba()

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        found = await super().outputs(model, inputs)
        best = found["policy"].argmax(axis=1)
        if simulations := self.protocol.simulations:
            if self._search.gamma is None:
                raise BadInput(
                    "A search needs the discount that the agent was trained with, and its file "
                    "does not state it. Add --gamma G, where G is `discount` in muzero-general's "
                    "game file: 0.997 for most games, 0.999 for LunarLander. "
                    "Or play the policy head alone with --simulations 0."
                )
            from evalsvc.search.run import search  # loads Numba, which no other agent needs

            result = await search(
                partial(model.run, graph=DYNAMICS_GRAPH),
                found,
                rule=self._search.rule,
                simulations=simulations,
                gamma=self._search.gamma,
                margin=self._search.margin,
                mask=inputs.get("mask"),
            )
            best, policy, value = result.action, result.policy, result.value[:, None]
            found = {"policy": policy.astype(np.float32, "C"), "value": value.astype(np.float32)}
        return sampled(found["policy"], states) if self.protocol.sample else best, found

    async def outputs(self, model: Model, inputs: Arrays) -> Arrays:
        """The network's own, from both graphs: also `reward` and `next_value` [B, A] for each
        action, and `next_policy` [B, A] after the first."""
        outputs, rows = await super().outputs(model, inputs), batch_length(inputs)
        ahead = [
            await _advanced(model, outputs, np.full(rows, action))
            for action in range(self.signature.actions)
        ]
        return outputs | {
            "reward": np.hstack([state["reward"] for state in ahead]),
            "next_value": np.hstack([state["value"] for state in ahead]),
            "next_policy": ahead[0]["policy"],
        }


@cache
def _suggest_numba() -> None:
    if not find_spec("numba"):
        log.warning('A search is several times faster after: pip install "evalsvc[search]"')


async def unrolled(model: Model, inputs: Arrays, actions: NDArray[np.int64]) -> Arrays:
    """The `reward` and `value` [B, K] that the model predicts after each of `actions` [B, K]."""
    state, steps = await model.run(inputs), []
    for action in actions.T:
        state = await _advanced(model, state, np.ascontiguousarray(action))
        steps.append((state["reward"], state["value"]))
    rewards, values = zip(*steps, strict=True)
    return {"reward": np.hstack(rewards), "value": np.hstack(values)}


async def _advanced(model: Model, state: Arrays, action: NDArray[np.int64]) -> Arrays:
    return await model.run({"previous_latent": state["latent"], "action": action}, DYNAMICS_GRAPH)


POLICY = SearchPolicy
