"""A child never outlives its parent, and its end is always noticed."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from evalsvc.system.child_process import ChildDied, in_child_process, start_child
from evalsvc.system.errors import InternalError
from tests.service.processes import all_gone, until

PARENT = """
from evalsvc.system.child_process import start_child
def never_listens(parent):
    import os, subprocess
    parent.send([os.getpid(), subprocess.Popen(["sleep", "1000"]).pid, os.getppid()])
    while True:
        pass
started = start_child(never_listens)
print(*started.children[0].receive(), flush=True)
input()
"""


@pytest.mark.parametrize("victim", ["parent", "launcher"])
def test_a_busy_child_and_its_helper_end_when_one_above_is_killed(victim):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        (parent if victim == "parent" else family[-1]).kill()
        until(lambda: all_gone(family))
        parent.kill()


def test_a_death_is_told_with_its_signal():
    with (
        start_child(lambda _: os.kill(os.getpid(), signal.SIGTERM)) as started,
        pytest.raises(ChildDied, match="signal 15"),
    ):
        started.children[0].receive()


def test_items_come_before_an_error_of_ours():
    with in_child_process(lambda: (1 // n for n in (1, 0))) as items:
        assert next(items) == 1
        with pytest.raises(InternalError, match="ZeroDivisionError"):
            next(items)
