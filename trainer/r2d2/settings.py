"""The settings of the recurrent agents, and their defaults for each kind of observation."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from evalsvc_trainer.settings import DeepSettings, Steps, Width
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from evalsvc.spec.base import Probability

Length = Annotated[int, Field(ge=1, le=4096)]
Gap = Annotated[int, Field(ge=0, le=4096)]
Discount = Annotated[float, Field(ge=0, lt=1)]
_ONLY_FOR_DQN = (
    *("head", "atoms", "v_min", "v_max", "quantiles", "tau_samples", "kappa"),
    *("noisy", "backbone", "overlap", "averaging_steps", "exploration_hold"),
)


class RecurrentSettings(DeepSettings):
    """The games' epsilons are spread from `epsilon_start` to `epsilon_end`, by equal ratios."""

    # R2D2
    recurrent: bool = Field(True, description="False leaves the LSTM out")
    memory_units: Width = 512
    stored_state: bool = Field(True, description="False starts each replayed sequence from zeros")
    burn_in: Gap = Field(40, description="Steps replayed before a sequence, with no loss")
    sequence_length: Length = 80
    sequence_overlap: Gap = 40
    priority_mix: Probability = Field(0.9, description="The largest error's share in a priority")
    value_rescaling: bool = True
    # NGU
    episodic: bool = Field(False, description="Reward states unlike the episode's earlier ones")
    rnd: bool = Field(False, description="Multiply that reward in states that training rarely saw")
    intrinsic_scale: PositiveFloat = 1.0
    novelty_learning_rate: PositiveFloat = 5e-4
    novelty_steps: Length = Field(5, description="A sequence's last ones train those two parts")
    novelty_window: Steps = Field(10**9, description="Values that their running statistics span")
    refresh_rnd: bool = Field(False, description="Replay uses RND's present opinion of a state")
    arms: Annotated[int, Field(ge=1, le=256)] = Field(1, description="Policies in the family")
    beta: NonNegativeFloat = Field(0.3, description="The last arm's weight of intrinsic reward")
    gamma_end: Discount = Field(0.99, description="The last arm's gamma")
    cross_mixture: Probability = Field(0.0, description="Of sequences, replayed as a random arm's")
    retrace: bool = Field(False, description="In place of n-step returns")
    retrace_lambda: Probability = 0.95
    # Agent57
    gamma_start: Discount | None = Field(
        None, description="Arm 0's, if the first arms look further"
    )
    separate_intrinsic: bool = Field(False, description="A second network for intrinsic reward")
    bandit: bool = Field(False, description="Chooses each episode's arm; else it is random")
    bandit_window: Length = Field(90, description="Episodes")
    bandit_epsilon: Probability = 0.5
    precision: Literal["fp32"] = "fp32"

    @property
    def has_arms(self) -> bool:
        """Without an intrinsic reward there is no family, and the other settings of NGU rest."""
        return self.episodic or self.rnd

    @property
    def stride(self) -> int:
        """Steps between the starts of an episode's sequences."""
        return self.sequence_length - self.sequence_overlap

    def epsilons_at(self, step: int) -> np.ndarray:
        """Each game's. All are 1 in the warm-up, and fall to their own over `epsilon_steps`."""
        share = np.linspace(0, 1, self.games) if self.games > 1 else np.array([0.5])
        own = self.epsilon_start ** (1 - share) * self.epsilon_end**share
        fallen = 0 if step < self.warmup else min(1.0, step / self.epsilon_steps)
        return np.asarray(1 + fallen * (own - 1))

    @model_validator(mode="after")
    def _sequences_fit(self) -> Self:
        for name in _ONLY_FOR_DQN:
            if getattr(self, name) != DeepSettings.model_fields[name].default:
                raise ValueError(f"{name} belongs to the DQN family; leave it out")
        if len(self.hidden) < 2:
            raise ValueError("hidden needs two layers: one before the LSTM, and one after it")
        if self.stride < max(self.burn_in, 1):
            raise ValueError(
                "sequence_length must be above sequence_overlap, and by at least burn_in, "
                "so that every step is trained on after a whole burn-in"
            )
        if self.warmup < (least := self.games * (self.sequence_length + self.n_step)):
            raise ValueError(
                f"warmup must be at least games * (sequence_length + n_step), which is {least}, "
                "so that there is a whole sequence to learn from"
            )
        if self.has_arms and not (self.recurrent and self.gamma < 1):
            raise ValueError("episodic and rnd need recurrent=true and a gamma below 1")
        if not self.has_arms and (self.separate_intrinsic or self.bandit):
            raise ValueError("separate_intrinsic and bandit need episodic=true or rnd=true")
        return self


_NGU = {"episodic": True, "rnd": True, "retrace": True}
RECURRENT_ALGORITHMS: dict[str, dict[str, Any]] = {
    "r2d2": {},
    "ngu": _NGU,
    "agent57": _NGU | {"separate_intrinsic": True, "bandit": True, "gamma_start": 0.9999},
}
_COMMON = {
    "double": True,
    "dueling": True,
    "prioritised": True,
    "priority_alpha": 0.9,
    "priority_beta": 0.6,
    "n_step": 5,
    "gamma": 0.997,
    "loss": "squared",
    "epsilon_start": 0.4,
    "epsilon_end": 0.4**8,
    "epsilon_steps": 1,
    "games": 32,
    "round_steps": 128,
}
_VECTORS = {
    "hidden": (32, 64),
    "memory_units": 32,
    "normalise": True,
    "sequence_length": 16,
    "sequence_overlap": 0,
    "burn_in": 8,
    "batch_size": 16,
    "train_every": 16,
    "learning_rate": 3e-3,
    "learning_rate_decay": 0.98,
    "adam_epsilon": 1e-7,
    "warmup": 2000,
    "target_every": 256,
    "replay_size": 200_000,
    "epsilon_end": 0.03,  # in a short run, nearly greedy games say little of the other actions
}
_NOVELTY_OF_VECTORS = {
    "arms": 8,
    "hidden": (64, 32),
    "learning_rate": 2e-3,
    "batch_size": 32,
    "train_every": 32,
    "intrinsic_scale": 0.03,  # a new state's episodic reward is about 30
    "novelty_window": 2000,
    "refresh_rnd": True,
    "novelty_steps": 16,
    "cross_mixture": 0.5,
}
_SCREENS = {
    "torso": "nature",
    "hidden": (512, 512),
    "observation_divisor": (255.0,),
    "batch_size": 16,
    "train_every": 160,
    "learning_rate": 1e-4,
    "adam_epsilon": 1e-5,
    "max_grad_norm": 40,
    "replay_size": 1_000_000,
}


def recurrent_preset(
    own: dict[str, Any], found: dict[str, Any], steps: int, *, atari: bool
) -> dict[str, Any]:
    """It depends on the kind of observation, never on the task's name.

    `own` is what the user and the algorithm state, and `found` what trying the game showed.
    """
    preset = _COMMON | (_SCREENS if atari else _VECTORS) | found
    if own["algo"] != "r2d2":
        preset |= {"arms": 32} if atari else _NOVELTY_OF_VECTORS
    if own["algo"] == "agent57" and atari:
        preset |= {"sequence_length": 160, "sequence_overlap": 80, "batch_size": 8}
    if atari:  # short runs warm up and copy the target sooner; the papers copy every 2,500 updates
        preset["warmup"] = min(max(steps // 50, 5280 if own["algo"] == "agent57" else 2720), 50_000)
        preset["target_every"] = min(max(steps // 12_800, 25), 3125) * 128
    return preset
