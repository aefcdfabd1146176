"""Times whole processes, and prints the results as Markdown tables."""

import compileall
import os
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
PAGE = ROOT / "docs/performance.md"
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
    cpu_seconds: float
    """Its children's included."""


def timed(*command: object, exits: Sequence[int] = (0,)) -> Timing:
    with tempfile.TemporaryFile("w+") as output:
        start, peak, cpu_before = time.perf_counter(), 0, _children_cpu_seconds()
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
        return Timing(seconds, peak, output.read(), _children_cpu_seconds() - cpu_before)


def _children_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Each row is printed as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *rest = (f"| {' | '.join(map(str, row))} |\n" for row in (header, *rows))
    return f"{first}|{'---|' * len(header)}\n{''.join(rest)}"


def write_block(name: str, text: str, page: Path = PAGE) -> None:
    """Prints `text`, and puts it in place of what lies between the page's markers of that name."""
    print(text, flush=True)
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, rest = page.read_text().split(opening)
    page.write_text(f"{before}{opening}\n{text}\n{closing}{rest.split(closing)[1]}")
