"""Signs of an agent's health, and what they mean in plain words."""

from pydantic import Field

from evalsvc.spec.base import Frozen


class Diagnostics(Frozen):
    """Null where a figure does not apply or was not asked for."""

    action_gap_mean: float | None = Field(default=None, description="Best Q less second best")
    td_error_mean_abs: float | None = Field(default=None, description="In training's units")
    top_action_share: float | None = Field(default=None, description="Of the most used action")
    dormant_share: float | None = Field(default=None, description="Of hidden units")
    feature_rank: int | None = Field(default=None, description="srank of the last hidden layer")
    churn: float | None = Field(
        default=None, description="Greedy actions changed since the previous checkpoint"
    )
    calibration_error: float | None = Field(default=None, description="Of predicted returns")
    edge_mass: float | None = Field(default=None, description="On C51's two edge atoms")


class Finding(Frozen):
    code: str
    message: str = Field(description="What is wrong, with the figures that show it")
    next_step: str
