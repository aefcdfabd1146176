"""The states of an episode that are worth a look."""

import numpy as np

from evalsvc.spec.episode import Doubles
from evalsvc.spec.results.belief import Moment, Timeline

# In the very last state before a loss, the cause has usually left the screen.
STEPS_BEFORE_LOST_LIFE = 5


def notable_steps(timeline: Timeline) -> dict[Moment, list[int]]:
    """Each kind's steps: one for a largest, one a life, none where the kind does not apply."""
    excess = timeline.predicted_return - timeline.mc_return
    lost = np.flatnonzero(timeline.life_lost)
    return {
        "action-gap": _largest(timeline.action_gap.astype(np.float64)),
        "overestimate": _largest(np.where(timeline.in_gap, excess, np.nan)),
        "surprise": _largest(np.abs(timeline.td_error)),
        "life-lost": (lost - STEPS_BEFORE_LOST_LIFE).clip(0).tolist(),
    }


def _largest(values: Doubles) -> list[int]:
    return [] if np.isnan(values).all() else [int(np.nanargmax(values))]
