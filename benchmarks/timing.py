"""Times whole processes, and prints the results as Markdown tables."""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from evalsvc.runtime.meters import family_ram_bytes

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "checkpoints"
PONG = SHARED / "atari" / "xjh_dqn_pong.pth"
EVALSVC = (sys.executable, "-m", "evalsvc")
PEERS = (sys.executable, "-m", "benchmarks.peers")
SAMPLE_SECONDS = 1.0

# As pip does on installing, and did for the peers.
for package in ("evalsvc", "trainer"):
    compileall.compile_dir(ROOT / package, quiet=1)


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_ram_bytes: int
    """The most that the process and its children held at once."""
    output: str


def timed(*command: object, exits: Sequence[int] = (0,)) -> Timing:
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([str(word) for word in command], stdout=output, cwd=ROOT)
        sampled = start
        while process.poll() is None:
            time.sleep(0.005)
            if time.perf_counter() - sampled > SAMPLE_SECONDS:
                sampled = time.perf_counter()
                with suppress(psutil.Error):
                    peak = max(peak, family_ram_bytes(process))
        seconds = time.perf_counter() - start
        if process.returncode not in exits:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        return Timing(seconds, peak, output.read())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
