"""What every checkpoint format becomes. Nothing downstream knows where it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from evalsvc.spec.atari import Pixels
from evalsvc.spec.base import Frozen, Probability, added
from evalsvc.spec.muzero import MuZeroWeights
from evalsvc.spec.network import Network, Observation
from evalsvc.spec.protocol import PlaySettings


class TrainingFacts(Frozen):
    """The units in which Q was learned. Null means that nobody has said."""

    gamma: Probability | None = None
    reward_clip: bool | Literal["sign"] | None = None
    """True holds rewards to [-1, 1]; `sign` keeps only their sign."""
    life_loss_terminal: bool | None = None
    reward_limit: PositiveFloat | None = added(None, "Rewards were held to within this of 0")
    normalised_rewards: bool | None = added(None, "Q is in units that no score has")
    unknown_output: bool | None = added(None, "Q is from before a last module that is not known")
    arm: NonNegativeInt | None = added(None, "The policy of an NGU or Agent57 family that played")
    beta: NonNegativeFloat | None = added(None, "That arm's weight of the intrinsic reward")


class Checkpoint(Frozen):
    checkpoint_id: str = Field(description="SHA-256 of the file")
    path: str = Field(description="The path as the user gave it")
    format: str
    algorithm: str | None
    train_steps: int | None
    train_seed: int | None
    parameters: int


@dataclass(frozen=True, slots=True)
class Weights:
    """A described network with its arrays, named as `Network.weight_shapes` says."""

    network: Network
    arrays: dict[str, NDArray[np.float32]]
    unknown_output: bool = False


@dataclass(frozen=True, slots=True)
class UserModule:
    """The user's own `nn.Module`, which maps one batch of scaled observations to Q or a policy."""

    module: Any
    observation: Observation
    actions: int
    gives: Literal["q", "logits", "probabilities"] = "q"
    reward_scale: float | None = None
    """What its critic's V is multiplied by. Null if it has no critic."""


@dataclass(frozen=True, slots=True)
class OnnxGraph:
    """Someone's ONNX model, wrapped to have the inputs and outputs of one of ours."""

    serialized: bytes
    observation: Observation
    actions: int


@dataclass(frozen=True, slots=True)
class UserFunction:
    """The user's own callable, which maps one observation to one action."""

    code: str | Callable[..., Any]
    observation: Observation
    actions: int
    as_given: Callable[[NDArray[Any]], Any]
    """From an observation as a model takes it to the nesting and types of its space."""
    first_action: int = 0
    set_up: Callable[[], None] | None = None
    """Gives its modules, in a worker, the values that they hold in the caller's process."""


Described = Weights | MuZeroWeights
Body = Described | UserModule | OnnxGraph | UserFunction


@dataclass(frozen=True, slots=True, kw_only=True)
class Agent:
    body: Body
    checkpoint: Checkpoint
    training: TrainingFacts
    play: PlaySettings
    """The env and the rules that the file, its spec and `--env` state."""
    pixels: Pixels

    @property
    def observation(self) -> Observation:
        return (self.body.network if isinstance(self.body, Weights) else self.body).observation

    @property
    def actions(self) -> int:
        return (self.body.network if isinstance(self.body, Weights) else self.body).actions
