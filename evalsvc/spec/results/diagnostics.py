"""Signs of an agent's health, and what they mean in plain words."""

from typing import Literal

from pydantic import Field

from evalsvc.spec.base import Frozen, added

CALIBRATION_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Diagnostics(Frozen):
    """Null where a figure does not apply or was not asked for."""

    action_gap_mean: float | None = Field(
        default=None, description="Mean of best Q or probability less second best, outside stalls"
    )
    td_error_mean_abs: float | None = Field(
        default=None, description="Mean absolute TD error outside stalls, in training's units"
    )
    top_action_share: float | None = Field(
        default=None, description="Share of states, outside stalls, with the commonest best action"
    )
    max_q: float | None = Field(default=None, description="The largest Q, or else V, of any state")
    policy_entropy: float | None = added(None, "Mean entropy of the policy outside stalls, in nats")
    random_score: float | None = Field(
        default=None, description="Mean score of random play: published for Atari, else measured"
    )
    probe_set: Literal["play", "fixed"] | None = Field(
        default=None,
        description="States behind the unit figures: the run's own, or one set for all agents",
    )
    probe_states: int | None = Field(default=None, description="Distinct states in that set")
    dormant_share: float | None = Field(
        default=None, description="Hidden units at or under 2.5% of their layer's mean activation"
    )
    dead_share: float | None = Field(
        default=None, description="Hidden units whose output is the same on every probe state"
    )
    feature_rank: int | None = Field(
        default=None, description="srank of the last hidden layer; null with too few probe states"
    )
    feature_units: int | None = Field(default=None, description="The last hidden layer's width")
    churn: float | None = Field(
        default=None,
        description="Share of probe states whose best action changed since churn_since",
    )
    churn_since: str | None = Field(
        default=None, description="checkpoint_id of the same training's previous checkpoint"
    )
    churn_train_steps: int | None = Field(
        default=None, description="Training steps between the two checkpoints"
    )
    calibration_curve: tuple[float, ...] | None = Field(
        default=None, description="Share of returns under the predicted 0.1, 0.2 ... 0.9 quantiles"
    )
    calibration_error: float | None = Field(
        default=None, description="Mean distance of that curve from its levels; 0 is calibrated"
    )
    calibration_ci_low: float | None = Field(
        default=None, description="Low end of its 95% interval, resampling whole episodes"
    )
    calibration_ci_high: float | None = Field(default=None, description="High end of that interval")
    crps: float | None = Field(
        default=None, description="Mean CRPS of the predicted return, in training's units"
    )
    edge_mass: float | None = Field(
        default=None, description="Mean probability on C51's two edge atoms, for the action taken"
    )
    reward_drift: tuple[float, ...] | None = added(
        None, "A planner's mean absolute error in the reward of step 1, 2 ... 10 ahead"
    )
    value_drift: tuple[float, ...] | None = added(
        None, "The same for V, against the V that it gave on really reaching that state"
    )
    return_drift: tuple[float, ...] | None = added(
        None, "The same for V, against the realised return from that state"
    )
    reward_ratio: float | None = added(
        None, "Real rewards over a planner's predicted ones, where one ratio fits most"
    )


class Finding(Frozen):
    code: str
    message: str = Field(description="What is wrong, with the figures that show it")
    next_step: str
