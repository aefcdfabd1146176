"""An exported model, asked on the CPU about the user's own observations."""

import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from evalsvc.agents.function import FunctionPolicy
from evalsvc.agents.kinds import make_policy
from evalsvc.agents.recurrent import CARRIED_INPUTS
from evalsvc.envs.spaces import mask_part
from evalsvc.export.model import ExportedModel
from evalsvc.live.observations import batch_of, observation_batch
from evalsvc.runtime.calls import ModelKey, finish
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.model import OpenModel
from evalsvc.spec.agent import Agent, UserFunction
from evalsvc.spec.environment import EnvInfo
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import (
    BATCH_BYTES,
    Arrays,
    Port,
    batch_length,
    concatenate,
    rows_within,
    split,
    take,
)
from evalsvc.system.errors import BadInput
from evalsvc.system.global_random import keeping_global_generators

MOST_ROWS = 1024


class Predictor:
    """Nothing is drawn at random: noisy layers are at their means, and `action` is the best."""

    def __init__(
        self, agent: Agent, protocol: Protocol, env: EnvInfo, model: ExportedModel
    ) -> None:
        self.action_names, self._space = env.action_names, env.observation
        greedy = protocol.model_copy(update={"noisy": False, "sample": False, "epsilon": 0.0})
        self._policy, self._ports = make_policy(model.signature, greedy), model.signature.inputs
        if isinstance(self._policy, FunctionPolicy) and isinstance(agent.body, UserFunction):
            self._policy = self._policy.playing(agent.body)
            if self._space.dtype == "float32":  # only a model needs them rounded
                self._space = self._space.model_copy(update={"dtype": "float64"})
        self._mask_part = protocol.action_mask and mask_part(self._space, agent.actions)
        self.plays_masked = protocol.action_mask
        self.needs_mask = protocol.action_mask and not self._mask_part
        path = Path(tempfile.mkdtemp(), "model.onnx")
        weakref.finalize(self, shutil.rmtree, path.parent, ignore_errors=True)
        path.write_bytes(model.serialized)
        self._model = OpenModel(ModelKey(path, CPU_PROVIDER))

    def predict(
        self, observations: Any, *, mask: Any = None, sequence: bool = False, **carried: Any
    ) -> Arrays:
        """The model's outputs and `action`, for a batch of observations or for one.

        An agent with a memory takes each as an episode's first, unless it is given `memory` (an
        earlier `next_memory`), or `sequence` says that they follow one another. `previous_action`
        and `previous_reward` are for an agent that takes them.
        """
        seen, single = observation_batch(observations, self._space)
        if mask is None and self._mask_part:
            mask = seen[:, self._mask_part.columns] != 0
        inputs = {"observation": seen} | {
            name: self._beside(len(seen), name, value)
            for name, value in (carried | {"mask": mask}).items()
            if value is not None
        }
        if "mask" in inputs and not inputs["mask"].any(axis=1).all():
            raise BadInput("A mask allows no action. Set at least one of each row to true.")
        if sequence and "memory" in self._ports and len(seen) > 1:
            outputs = self._along(inputs)
        elif sequence and isinstance(self._policy, FunctionPolicy):
            outputs = self._decide(inputs, one_episode=True)
        else:
            rows = rows_within(BATCH_BYTES, self._policy.signature.state_bytes, MOST_ROWS)
            outputs = concatenate([self._decide(part) for part in split(inputs, rows)])
        return take(outputs, 0) if single else outputs

    def __repr__(self) -> str:
        outputs = ", ".join(self._policy.signature.outputs)
        return f"<Predictor of {outputs} on {self._policy.protocol.env_id}>"

    def _beside(self, rows: int, name: str, value: Any) -> Any:
        ports = {name: port for name, port in self._ports.items() if name in CARRIED_INPUTS}
        ports["mask"] = Port((len(self.action_names),), "bool")
        if name not in ports:
            raise BadInput(f"This agent takes no {name}. Leave it out.")
        array = batch_of(name, value, ports[name])[0]
        if len(array) not in (1, rows):
            raise BadInput(f"There are {rows} observations, but {name} has {len(array)} rows.")
        if name == "previous_action" and not np.isin(array, range(len(self.action_names))).all():
            raise BadInput(f"{name} is a number from 0 to {len(self.action_names) - 1}.")
        return np.broadcast_to(array, (rows, *array.shape[1:]))

    def _decide(self, inputs: Arrays, *, one_episode: bool = False) -> Arrays:
        with keeping_global_generators():  # a function is given seeded ones
            rows, begin = batch_length(inputs), self._policy.begin
            states = [begin(0)] * rows if one_episode else [begin(0) for _ in range(rows)]
            whole = inputs | self._policy.signature.completed(inputs)
            actions, outputs = finish(self._policy.decide(self._model, whole, states))
        return outputs | {"action": actions}

    def _along(self, inputs: Arrays) -> Arrays:
        if missing := [n for n in CARRIED_INPUTS[1:] if n in self._ports and n not in inputs]:
            raise BadInput(f"Along a sequence, this agent also needs {' and '.join(missing)}.")
        outputs: list[Arrays] = []
        for step in split(inputs, 1):
            remembered = {"memory": outputs[-1]["next_memory"]} if outputs else {}
            outputs.append(self._decide(step | remembered))
        return concatenate(outputs)
