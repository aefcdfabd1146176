"""Everything that decides a training run. An algorithm's name only chooses defaults for these."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from evalsvc.spec.atari import NoopMax
from evalsvc.spec.base import AnyCase, Frozen, Probability, StepCount, added
from evalsvc.spec.env_kwargs import EnvKwargs
from evalsvc.spec.network import Centring, HeadKind
from evalsvc.spec.protocol import EnvId, PlaySettings

MAX_TRAINING_STEPS = 10**10
Steps = Annotated[int, Field(ge=1, le=MAX_TRAINING_STEPS)]
Width = Annotated[int, Field(ge=1, le=16_384)]


def _as_list(value: Any) -> Any:
    """`512` and `64,64` are lists too."""
    if isinstance(value, str):
        return value.strip("()[] ").split(",")
    return [value] if isinstance(value, int | float) else value


Listed = BeforeValidator(_as_list)


class RunSettings(Frozen):
    """What deep and tabular learners have in common."""

    env: EnvId
    env_kwargs: EnvKwargs = added({})
    action_mask: bool = added(False, "Explore and bootstrap among the allowed actions only")
    step_timeout: PositiveFloat = added(60.0, "Seconds for one step of your own environment")
    algo: str
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{0,59}$"), AnyCase] | None = Field(
        None, description="Recorded as the algorithm, so that an ablation is not pooled with it"
    )
    steps: Steps = Field(description="Agent steps, over all games")
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    checkpoints: Annotated[int, Field(ge=1, le=10_000)] = Field(10, description="Evenly spaced")
    gamma: Probability = 0.99
    reward_clip: bool = Field(False, description="Hold rewards to [-1, 1]")
    double: bool = Field(False, description="One estimate chooses the action, another scores it")
    epsilon_start: Probability = 1.0
    epsilon_end: Probability = 0.05
    epsilon_steps: Steps = Field(10_000, description="Over which epsilon falls")
    max_steps: StepCount | None = Field(None, description="Truncates an episode")

    @property
    def play(self) -> PlaySettings:
        """The game's rules, as checkpoints record them."""
        return PlaySettings(**self.model_dump(include=set(PlaySettings.model_fields) - {"noisy"}))

    def epsilon_at(self, step: int) -> float:
        share = min(1.0, step / self.epsilon_steps)
        return self.epsilon_start + share * (self.epsilon_end - self.epsilon_start)

    def checkpoint_steps(self) -> list[int]:
        count = min(self.checkpoints, self.steps)
        return [self.steps * index // count for index in range(1, count + 1)]


class TabularSettings(RunSettings):
    step_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    step_size_power: Probability = Field(0.8, description="Step size is over updates**this")
    epsilon_power: Probability = Field(0.0, description="Epsilon is over a state's visits**this")
    synchronous: bool = Field(False, description="Each step updates every state and action")


class GradientSettings(RunSettings):
    """What every learner of a network has in common."""

    torso: Annotated[Literal["mlp", "nature", "small", "data-efficient"], AnyCase] = "mlp"
    learning_rate: PositiveFloat = 1e-3
    learning_rate_decay: Probability = Field(0.0, description="The share lost by the last step")
    max_grad_norm: PositiveFloat = 10.0
    batch_size: Annotated[int, Field(ge=1, le=8192)] = 64
    train_every: Annotated[float, Field(ge=1 / 16)] = Field(4, description="Steps an update")
    warmup: Steps = Field(1000, description="Steps of random play before the first update")
    games: Annotated[int, Field(ge=1, le=256)] = Field(8, description="Played side by side")
    round_steps: Annotated[int, Field(ge=1, le=4096)] = 64

    def updates_by(self, step: int) -> int:
        return int(max(0, step - self.warmup) / self.train_every)

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * (1 - self.learning_rate_decay * step / self.steps)


class DeepSettings(GradientSettings):
    # The parts
    dueling: bool = False
    centring: Annotated[Centring, AnyCase] = "mean"
    backbone: Annotated[Literal["shared", "separate"], AnyCase] = "shared"
    prioritised: bool = False
    priority_alpha: Probability = 0.5
    priority_beta: Probability = Field(0.4, description="At the start; it rises to 1")
    n_step: Annotated[int, Field(ge=1, le=100)] = 1
    noisy: bool = False
    head: Annotated[HeadKind, AnyCase] = "scalar"
    atoms: Annotated[int, Field(ge=2, le=1000)] = 51
    v_min: float = -10.0
    v_max: float = 10.0
    quantiles: Annotated[int, Field(ge=1, le=1000)] = Field(32, description="Fixed levels")
    tau_samples: Annotated[int, Field(ge=1, le=256)] = Field(8, description="IQN's random levels")
    kappa: NonNegativeFloat = Field(1.0, description="Of the quantile Huber loss")
    # The network
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=16), Listed] = (128, 128)
    observation_divisor: Annotated[tuple[PositiveFloat, ...], Field(min_length=1), Listed] = (1.0,)
    normalise: bool = Field(False, description="Scale observations by their range in the warm-up")
    layer_norm: bool = Field(False, description="In each dense hidden layer")
    # Learning
    loss: Annotated[Literal["huber", "squared"], AnyCase] = "huber"
    adam_epsilon: PositiveFloat = 1e-8
    target_every: Steps = Field(256, description="Steps between copies to the target net")
    replay_size: Steps = 100_000
    averaging_steps: Annotated[int, Field(ge=0, le=MAX_TRAINING_STEPS)] = Field(
        0, description="Checkpoints hold the weights' moving average over about this many"
    )
    # Playing
    exploration_hold: Annotated[int, Field(ge=1, le=10_000)] = Field(
        1, description="Steps for which a random action is kept"
    )
    life_loss_terminal: bool = False
    serve: Annotated[Literal["none", "fire"], AnyCase] | None = None
    sticky_prob: Probability | None = None
    noop_max: NoopMax | None = None
    # Arithmetic. These change rounding, so a resumed run keeps what `auto` first chose.
    precision: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = "auto"
    threads: Annotated[int, Field(ge=0, le=256)] = Field(0, description="0 chooses")
    overlap: bool = Field(False, description="Play and prepare batches on a second thread")

    def averaging_share(self, start: int, end: int) -> float:
        """A round's weight in the average, whose span is at most a fifth of the run so far."""
        return (end - start) / max(end - start, min(self.averaging_steps, end / 5))

    def priority_beta_at(self, step: int) -> float:
        return self.priority_beta + (1 - self.priority_beta) * step / self.steps

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError(f"v_min ({self.v_min}) must be below v_max ({self.v_max})")
        if self.warmup < (least := self.games * self.n_step):
            raise ValueError(
                f"warmup must be at least games * n_step, which is {least}, "
                "so that there is a whole return to learn from"
            )
        if not self.dueling and (self.backbone, self.centring) != ("shared", "mean"):
            raise ValueError("backbone and centring belong to a dueling net; set dueling=true")
        if self.head == "implicit" and self.backbone == "separate":
            raise ValueError(
                "an implicit head mixes its levels into the shared features; use backbone=shared"
            )
        return self
