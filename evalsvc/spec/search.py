"""How a planning agent searches."""

from typing import Annotated, Literal

from pydantic import Field

from evalsvc.spec.base import Frozen, Probability

DEFAULT_SIMULATIONS, MAX_SIMULATIONS = 50, 2000
Simulations = Annotated[int, Field(ge=0, le=MAX_SIMULATIONS)]
SearchRule = Literal["puct", "puct_siblings", "gumbel"]
"""`puct` scales Q by the whole tree's extremes, as muzero-general does; `puct_siblings` by the
parent's value and the siblings' Q, as mctx does."""


class Search(Frozen):
    """The agent's own part. The number of simulations is the protocol's."""

    rule: SearchRule
    gamma: Probability | None
    """Null where nobody has said, and then only the policy head can play."""
    margin: Probability = 0.0
    """For `gumbel`. A spread of Q below this share of the state's value counts for less."""
