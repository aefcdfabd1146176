"""A model that the store keeps, opened on the CPU to be asked about states of our choosing."""

from pathlib import Path

from evalsvc.agents.kinds import make_policy
from evalsvc.export.builder import Builder
from evalsvc.rollout.replay import Replay
from evalsvc.runtime.calls import ModelKey, finish
from evalsvc.runtime.engine import CPU_PROVIDER
from evalsvc.runtime.model import OpenModel
from evalsvc.spec.protocol import Protocol
from evalsvc.spec.signature import Arrays, stack
from evalsvc.system.errors import BadInput


class KeptModel:
    """Noisy layers are at their mean weights."""

    def __init__(self, path: Path, protocol: Protocol) -> None:
        if not path.is_file():
            raise BadInput(
                f"This needs the run's model, and the store does not have {path}. "
                "Evaluate the checkpoint again with this --db."
            )
        protocol = protocol.model_copy(update={"noisy": False})
        if (signature := Builder(path.read_bytes()).signature()).kind == "function":
            raise BadInput("This needs a network, and the agent is a Python function.")
        self._policy = make_policy(signature, protocol)
        self._model = OpenModel(ModelKey(path, CPU_PROVIDER))

    def infer(self, inputs: Arrays) -> Arrays:
        return finish(self._policy.outputs(self._model, inputs))

    def inputs_at(self, replay: Replay, wanted: int) -> Arrays:
        """A batch of the one state at that step, with the memory that the agent had there."""
        steps = replay.inputs(self._policy, self._model)
        return next(stack([inputs]) for step, inputs in steps if step == wanted)
