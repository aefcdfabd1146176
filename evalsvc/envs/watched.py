"""Runs the user's environment in another process, where a hang or a crash is an error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from evalsvc.envs.game import NO_SEED, episode_fault
from evalsvc.system import child_process
from evalsvc.system.child_process import (
    IDLE,
    IN_AGENT,
    SEED,
    STEP,
    Channel,
    Child,
    ChildDied,
    start_child,
)
from evalsvc.system.errors import BadInput

Run = Callable[[Callable[[], Any]], Any]
"""Gives the result of a job that it has run in a watched process."""
STEP_TIMEOUT, WATCH_SECONDS = 60, 0.25
_calls = count(1)
"""Tells many calls at one seed and step, as of golden states, from one that hangs."""


@contextmanager
def making() -> Iterator[None]:
    """For the user's code outside any episode."""
    position = child_process.position
    position[SEED], position[STEP] = NO_SEED, -1
    try:
        yield
    finally:
        position[STEP] = IDLE


@contextmanager
def acting(seed: int, step: int) -> Iterator[None]:
    """For a function agent's code. Step -1 is the making of the episode's copy."""
    position = child_process.position
    position[SEED], position[STEP], position[IN_AGENT] = seed, step, next(_calls)
    try:
        yield
    finally:
        position[STEP], position[IN_AGENT] = IDLE, 0


def run_watched(job: Callable[[], Any], step_timeout: float = STEP_TIMEOUT) -> Any:
    """In a new process. A pool has warm ones: see `Pool.run`."""
    with start_child(partial(_reply, job)) as started:
        return receive_watching(started.children[0], step_timeout)


def receive_watching(child: Child, step_timeout: float) -> Any:
    while not child.connection.poll(WATCH_SECONDS):
        refuse_hang(child, step_timeout)
    try:
        return child.receive()
    except ChildDied as death:
        if child.position[STEP] == IDLE:
            raise
        raise crash_fault(child, death) from None


def refuse_hang(child: Child, step_timeout: float) -> None:
    if child.stuck_seconds() > step_timeout:
        raise _fault(child, f"took over {step_timeout:g} s (see --step-timeout)")


def crash_fault(child: Child, death: ChildDied) -> BadInput:
    return _fault(child, f"ended its process, which {death.how},")


def _fault(child: Child, what: str) -> BadInput:
    who = "agent" if child.position[IN_AGENT] else "environment"
    return episode_fault(what, child.position[SEED], child.position[STEP], who)


def _reply(job: Callable[[], Any], parent: Channel) -> None:
    parent.send(job())
