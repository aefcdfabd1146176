"""Finds the stretches in which an agent only goes round in circles."""

import numpy as np

from evalsvc.spec.episode import Episode, Flags

MIN_STALL_STEPS = 500
MIN_STALL_STEPS_AT_CAP = 100


def stalled_states(episode: Episode) -> Flags:
    """A long stretch with no reward or lost life, most of whose states came before.

    It runs from the point that best splits the stretch into new states and repeated ones.
    Not all need repeat: an idle Atari screen changes colour now and then.
    """
    stalled = np.zeros(episode.steps, np.bool_)
    if episode.steps < MIN_STALL_STEPS_AT_CAP or not episode.repeated.any():
        return stalled
    events = np.flatnonzero((episode.rewards != 0) | episode.life_lost)
    starts, stops = np.append(0, events + 1), np.append(events, episode.steps)
    shortest = np.full(len(starts), MIN_STALL_STEPS)
    if episode.end_reason == "truncated":
        shortest[-1] = MIN_STALL_STEPS_AT_CAP
    for index in np.flatnonzero(stops - starts >= shortest):
        start, stop = starts[index], stops[index]
        surplus = np.cumsum(np.where(episode.repeated[start:stop], 1, -1)[::-1])
        length = surplus.argmax() + 1
        if length >= shortest[index] and surplus[length - 1] > 0:
            stalled[stop - length : stop] = True
    return stalled
