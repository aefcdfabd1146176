"""NGU and Agent57: Q agents that are told, at each step, how new the last state was."""

import math

import numpy as np

from evalsvc.agents.policy import Choice, Model, Policy, PolicyState, best_allowed
from evalsvc.spec.episode import Floats
from evalsvc.spec.ngu import EMBEDDING_SIZE, NOVELTY_GRAPH
from evalsvc.spec.signature import Arrays

NEIGHBOURS, CAPACITY = 10, 30_000
CLUSTER_DISTANCE, KERNEL_EPSILON, PSEUDO_COUNT = 0.008, 0.0001, 0.001
NO_EMBEDDINGS: Floats = np.zeros((0, EMBEDDING_SIZE), np.float32)


def visit(earlier: Floats, embedding: Floats) -> tuple[Floats, Floats]:
    """The squared distances to the nearest earlier embeddings, and the memory with this one."""
    distances = np.sort(np.square(earlier - embedding).sum(axis=1))[:NEIGHBOURS]
    return distances, np.concatenate([earlier[1 - CAPACITY :], embedding[None]])


def episodic_reward(distances: Floats) -> float:
    """From squared distances over their running mean (Badia et al. 2020); 0 with no neighbour.

    The paper also gives 0 above a similarity of 8, which ten neighbours cannot reach.
    """
    kernels = [
        KERNEL_EPSILON / (max(distance - CLUSTER_DISTANCE, 0) + KERNEL_EPSILON)
        for distance in distances.tolist()
    ]
    return 1 / (math.sqrt(sum(kernels)) + PSEUDO_COUNT) if kernels else 0.0


class NguPolicy(Policy):
    """The novelty graph gives a `modulator` and any `embedding`, scaled by frozen statistics.

    With two networks, `q` is the extrinsic one's, and `mixed_q` chooses the action.
    """

    def begin(self, seed: int) -> PolicyState:
        state = super().begin(seed)
        state.inputs["previous_intrinsic_reward"] = np.zeros(1, np.float32)
        state.carried["embeddings"] = NO_EMBEDDINGS
        return state

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        outputs = await self.outputs(model, inputs)
        observation = np.ascontiguousarray(inputs["observation"])
        novelty = await model.run({"observation": observation}, NOVELTY_GRAPH)
        rewards = novelty["modulator"].copy()
        for row, state in enumerate(states):
            kept = state.carried
            if "embedding" in novelty:
                distances, kept["embeddings"] = visit(kept["embeddings"], novelty["embedding"][row])
                rewards[row] *= episodic_reward(distances)
            kept["intrinsic_reward"] = rewards[row]
        actions = best_allowed(outputs.get("mixed_q", outputs["q"]), inputs)
        return actions, outputs | {"intrinsic_reward": rewards}

    def observe(self, state: PolicyState, action: int, reward: float) -> None:
        state.inputs["previous_intrinsic_reward"] = state.carried["intrinsic_reward"]


POLICY = NguPolicy
