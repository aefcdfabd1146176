"""An exported model, asked on the CPU about the user's own observations."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalsvc.agents.kinds import make_policy
from evalsvc.agents.policy import PolicyState
from evalsvc.agents.recurrent import CARRIED_INPUTS
from evalsvc.export.model import ExportedModel
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.model import ModelKey, OpenModel, finish
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, Port, batch_length, concatenate, split, take
from evalsvc.system.errors import BadInput

ROWS_AT_ONCE = 1024


class Predictor:
    """Nothing is drawn at random: noisy layers are at their means, and `action` is the best."""

    def __init__(
        self,
        model: ExportedModel,
        protocol: Protocol,
        action_names: tuple[str, ...],
        discrete_states: int | None,
    ) -> None:
        self.action_names, self._discrete_states = action_names, discrete_states
        greedy = protocol.model_copy(update={"noisy": False, "sample": False, "epsilon": 0.0})
        self._policy, self._ports = make_policy(model.signature, greedy), model.signature.inputs
        self._seen = {
            name: port
            for name, port in self._ports.items()
            if name not in (*CARRIED_INPUTS, "noise", "mask")
        }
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
        inputs, single = self.inputs_of(observations)
        rows = batch_length(inputs)
        others = {name: self._ports[name] for name in CARRIED_INPUTS if name in self._ports}
        others["mask"] = Port((len(self.action_names),), "bool")
        for name, value in {**carried, "mask": mask}.items():
            if value is None:
                continue
            if name not in others:
                raise BadInput(f"This agent takes no {name}. Leave it out.")
            array = _batch(name, value, others[name])[0]
            if len(array) not in (1, rows):
                raise BadInput(f"There are {rows} observations, but {name} has {len(array)} rows.")
            inputs[name] = np.broadcast_to(array, (rows, *array.shape[1:]))
        if "mask" in inputs and not inputs["mask"].any(axis=1).all():
            raise BadInput("A mask allows no action. Set at least one of each row to true.")
        if sequence and "memory" in self._ports:
            outputs = self._along(inputs)
        else:
            outputs = concatenate([self._decide(part) for part in split(inputs, ROWS_AT_ONCE)])
        return take(outputs, 0) if single else outputs

    def inputs_of(self, observations: Any) -> tuple[Arrays, bool]:
        """As a batch, and whether it was one observation."""
        observations = _unwrapped(observations)
        given = {"observation": observations}
        if "observation" not in self._seen or len(self._seen) > 1:
            given = self._by_key(observations)
        batches = {name: _batch(name, given[name], port) for name, port in self._seen.items()}
        inputs = {name: array for name, (array, _) in batches.items()}
        if len({len(array) for array in inputs.values()}) > 1:
            raise BadInput("The keys of the observations hold different numbers of rows.")
        if count := self._discrete_states:
            states = inputs["observation"]
            if states.min() < 0 or states.max() >= count:
                raise BadInput(f"A state of this environment is a number from 0 to {count - 1}.")
        return inputs, all(single for _, single in batches.values())

    def __repr__(self) -> str:
        outputs = ", ".join(self._policy.signature.outputs)
        return f"<Predictor of {outputs} on {self._policy.protocol.env_id}>"

    def _by_key(self, observations: Any) -> dict[str, Any]:
        keys = {name: name.removeprefix("observation.") for name in self._seen}
        try:
            if isinstance(observations, Mapping):
                return {name: observations[key] for name, key in keys.items()}
            return {name: [one[key] for one in observations] for name, key in keys.items()}
        except (LookupError, TypeError):
            wanted = ", ".join(keys.values())
            raise BadInput(f"This agent's observation is a dict with the keys {wanted}.") from None

    def _decide(self, inputs: Arrays) -> Arrays:
        states: list[PolicyState] = [self._policy.begin(0) for _ in range(batch_length(inputs))]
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


def _unwrapped(value: Any) -> Any:
    """Out of torch tensors, and of frames' columns that hold an array in each cell."""
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    holds_objects = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    if holds_objects or (isinstance(value, Sequence) and value and hasattr(value[0], "detach")):
        return [_unwrapped(one) for one in value]
    return value


def _batch(name: str, value: Any, port: Port) -> tuple[NDArray[Any], bool]:
    try:
        given = np.asarray(_unwrapped(value))
    except ValueError:
        raise BadInput(f"The rows of {name} differ in shape. Each is {list(port.shape)}.") from None
    if given.dtype.kind not in "biuf":
        raise BadInput(f"{name} must hold numbers, and it is {value!r:.80}.")
    if port.shape == (1,) and name in CARRIED_INPUTS:
        given = given.reshape(-1, 1)
    single = given.shape == port.shape
    if not (single or (given.shape[1:] == port.shape and given.size)):
        raise BadInput(
            f"{name} has shape {list(given.shape)}. Give one of shape {list(port.shape)}, as the "
            "environment gives it, or a batch of them."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        array = given.astype(port.dtype)
    if not (np.isfinite(array).all() if array.dtype.kind == "f" else np.array_equal(array, given)):
        raise BadInput(
            f"{name} has values that are no finite {port.dtype}. Give it as the environment "
            "does: the model scales it by itself."
        )
    return array[None] if single else array, single
