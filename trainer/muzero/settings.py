"""MuZero's settings, its presets and the network that they describe."""

from typing import Annotated, Any, Literal, Self

from evalsvc_trainer.dqn.architecture import CONVOLUTIONS, MAX_PARAMETERS
from evalsvc_trainer.settings import GradientSettings, Listed, RunSettings, Steps, Width
from pydantic import Field, NonNegativeFloat, model_validator

from evalsvc.spec.base import AnyCase, Probability
from evalsvc.spec.muzero import MuZeroLayer, MuZeroNetwork
from evalsvc.spec.network import Observation
from evalsvc.spec.search import SearchRule, Simulations
from evalsvc.system.errors import BadInput

VECTOR_PRESET: dict[str, Any] = {
    "learning_rate": 2e-3,
    "learning_rate_decay": 0.95,
    "max_grad_norm": 5.0,
    "batch_size": 128,
}
ATARI_PRESET = VECTOR_PRESET | {
    "torso": "nature",
    "hidden": (512,),
    "latent": 256,
    "support": 300,
    "learning_rate": 3e-4,
    "batch_size": 64,
    "train_every": 8,
    "reanalyse": 2,
    "replay_size": 50_000,
    "reward_clip": True,
}
_OF_Q_LEARNING = ("double", "epsilon_start", "epsilon_end", "epsilon_steps")


class MuZeroSettings(GradientSettings):
    gamma: Probability = 0.997
    # The search
    search: Annotated[SearchRule, AnyCase] = "gumbel"
    simulations: Annotated[Simulations, Field(ge=1)] = 16
    margin: Probability = Field(0.1, description="Of a checkpoint's search; training's has none")
    reanalyse: Annotated[float, Field(ge=0, le=1000)] = Field(
        8, description="Stored states searched again for each new step; 0 turns reanalysis off"
    )
    # The network
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=16), Listed] = (128,)
    latent: Annotated[Width, Field(ge=2)] = 64
    support: Annotated[int, Field(ge=1, le=1000)] = Field(30, description="S, of -S to S")
    # Learning
    unroll: Annotated[int, Field(ge=1, le=50)] = 5
    n_step: Annotated[int, Field(ge=1, le=200)] = 10
    value_weight: NonNegativeFloat = 0.5
    consistency_weight: NonNegativeFloat = Field(
        2.0, description="Pulls a predicted latent state towards the real one; 0 in the paper"
    )
    weight_decay: NonNegativeFloat = 1e-4
    replay_size: Annotated[Steps, Field(ge=1000)] = 100_000
    # Playing
    threads: Annotated[int, Field(ge=1, le=256)] = 1
    precision: Annotated[Literal["fp32"], AnyCase] = "fp32"

    def temperature_at(self, step: int) -> float:
        """Of pUCT's visits, as the paper lowers it."""
        return 1.0 if step < self.steps / 2 else 0.5 if step < self.steps * 3 / 4 else 0.25

    def network(self, observation: Observation, actions: int) -> MuZeroNetwork:
        hidden = [
            MuZeroLayer(units=units, activation="relu", norm="layer") for units in self.hidden
        ]

        def ending_in(units: int) -> tuple[MuZeroLayer, ...]:
            return (*hidden, MuZeroLayer(units=units, activation="none"))

        convolutions = tuple(
            MuZeroLayer(units=units, activation="relu", kernel=(kernel, kernel), stride=stride)
            for units, kernel, stride in CONVOLUTIONS[self.torso]
        )
        if observation.dtype == "uint8" and len(observation.shape) > 1:
            observation = observation.model_copy(update={"divisor": (255.0,)})
        network = MuZeroNetwork.checked(
            {
                "observation": observation,
                "actions": actions,
                "representation": convolutions + ending_in(self.latent),
                "dynamics": ending_in(self.latent),
                "reward": ending_in(2 * self.support + 1),
                "policy": ending_in(actions),
                "value": ending_in(2 * self.support + 1),
                "search_rule": self.search,
                "search_margin": self.margin,
            },
            f"The {self.torso} torso does not fit {self.env} (try torso=mlp)",
        )
        if network.parameters > MAX_PARAMETERS:
            raise BadInput(f"That network has over {MAX_PARAMETERS:,} parameters. Lower hidden.")
        return network

    @model_validator(mode="after")
    def _takes_nothing_of_q_learning(self) -> Self:
        for name in _OF_Q_LEARNING:
            if getattr(self, name) != RunSettings.model_fields[name].default:
                raise ValueError(f"{name} belongs to Q-learning; MuZero explores by its search")
        return self
