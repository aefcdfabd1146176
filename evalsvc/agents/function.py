"""Plays the user's own Python function, of which nothing is known: it may draw and remember."""

import copy
import inspect
import operator
import pickle
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Self

import numpy as np

from evalsvc.agents.policy import SAMPLE_STREAM, Choice, Model, Policy, PolicyState
from evalsvc.envs.data_files import agent_reading
from evalsvc.envs.game import NO_SEED
from evalsvc.envs.watched import acting
from evalsvc.spec.agent import UserFunction
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Signature, split
from evalsvc.system.child_process import pickled
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import reseed, seed_global_generators
from evalsvc.system.module_state import generators_of
from evalsvc.system.user_code import Code, code_name, load_code, running

Act = Callable[[Arrays], int]


class FunctionPolicy(Policy):
    """Its model only names the code by its hash. Its `policy` is 1 for the chosen action."""

    one_at_a_time = True
    _body: UserFunction

    def __init__(self, signature: Signature, protocol: Protocol) -> None:
        super().__init__(signature, protocol)
        self.stateless = self.deterministic = False

    def playing(self, body: UserFunction) -> Self:
        bound = copy.copy(self)
        bound._body = body
        return bound

    @property
    def code(self) -> Code:
        return self._body.code

    def begin(self, seed: int) -> PolicyState:
        seed_global_generators(seed)
        state = super().begin(seed)
        state.carried["act"] = np.array(self._fresh_copy(state))
        return state

    async def decide(self, model: Model, inputs: Arrays, states: list[PolicyState]) -> Choice:
        pairs = zip(states, split(inputs, 1), strict=True)
        actions = np.array([state.carried["act"].item()(row) for state, row in pairs])
        return actions, {"policy": np.eye(self.signature.actions, dtype=np.float32)[actions]}

    def _fresh_copy(self, state: PolicyState) -> Act:
        """So that what a closure or an object remembers ends with the episode."""
        name = f"The agent {code_name(self._body.code)}"
        with running(name), agent_reading(), acting(state.seed, -1):
            if self._body.set_up:
                self._body.set_up()
            function: Any = pickle.loads(pickled(load_code(self._body.code)))
            function = function() if isinstance(function, type) else function
            wants_mask = "mask" in inspect.signature(function).parameters
            # Left alone, a seeded generator would give each copy the same draws.
            for generator in generators_of(function):
                reseed(generator, int(state.generator(SAMPLE_STREAM).integers(2**32)))
        seed_global_generators(state.seed)  # again, since its import or constructor may seed them

        steps, advice = count(), "It must map one observation to one action."

        def act(row: Arrays) -> int:
            given = state.as_given or partial(self._body.as_given, row["observation"][0])
            mask = {"mask": row["mask"][0]} if wants_mask and "mask" in row else {}
            with running(name, advice), agent_reading(), acting(state.seed, next(steps)):
                answer = function(given(), **mask)
            return self._index(answer, name)

        return act

    def _index(self, answer: Any, name: str) -> int:
        first, actions = self._body.first_action, self.signature.actions
        try:
            number = answer.item() if hasattr(answer, "item") else answer
            if 0 <= (index := operator.index(number) - first) < actions:
                return index
        except (TypeError, ValueError, RuntimeError):
            pass
        raise BadInput(
            f"{name} returned {answer!r:.80}. It must return one action, a whole number from "
            f"{first} to {first + actions - 1}."
        )


def load_as_agent(code: Code) -> None:
    """For a watched process, where a hang or a crash of the import is an error."""
    with agent_reading(), acting(NO_SEED, -1):
        load_code(code)


POLICY = FunctionPolicy
