import subprocess
import sys

import psutil
import pytest

from evalsvc.runtime.meters import family_ram_bytes

SHARED_BYTES = 100 << 20
FAMILY = f"""
import os, sys
shared = b"x" * {SHARED_BYTES}
if all(os.fork() for _ in range(3)):
    print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux tells which pages are shared")
def test_a_page_that_four_processes_share_counts_once():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FAMILY], **pipes) as parent:
        parent.stdout.readline()
        assert 1 < family_ram_bytes(psutil.Process(parent.pid)) / SHARED_BYTES < 1.5
