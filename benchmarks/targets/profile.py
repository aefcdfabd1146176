"""Where a command's time goes, from py-spy's samples of the threads that are running."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.contest import SCRATCH, Command, with_scratch
from benchmarks.timing import ROOT

PY_SPY = (Path(sys.executable).with_name("py-spy"), "record", "--subprocesses", "--nonblocking")
PARTS = {
    "importing torch": r"importlib\._bootstrap.*/torch/",
    "other imports": r"importlib\._bootstrap",
    "loading ROMs": r"load_rom ",
    "the emulator": r"atari/emulator\.py",
    "pixels": r"envs/atari/",
    "Gymnasium's step": r"gym_game\.py.*/gymnasium/",
    "the float64 reference": r"kept_reference |export/parity\.py",
    "saving checkpoints": r"trainer/run_folder\.py|checkpoints/native\.py",
    "replay": r"trainer/dqn/(replay|priorities)\.py",
    "updates": r"trainer/dqn/(learner|backward|losses)\.py",
    "acting": r"trainer/dqn/actor\.py",
    "reading and export": r"evaluation/prepare\.py",
    "the store": r"evalsvc/store/(intake|pending|database)\.py|_write_part ",
    "analysis": r"evaluation/record\.py|Worker\.(infer|latencies) ",
    "the network": r"runtime/session\.py",
    "the rollout loop": r"evalsvc/rollout/",
    "the memory meter": r"runtime/meters\.py",
    "the rest": r"",
}
"""A sample belongs to the first part that its stack matches."""


def profile(command: Command) -> dict[str, float]:
    """Each part's share, the largest first. Empty where py-spy may not read other processes."""
    flags = ("--rate", 50, "--format", "raw", "--full-filenames", "--output", f"{SCRATCH}/stacks")
    with with_scratch((f"{SCRATCH}/stacks", *PY_SPY, *flags, "--", *command)) as (name, *words):
        subprocess.run(words, cwd=ROOT, stdout=subprocess.DEVNULL)
        return shares(Path(name).read_text()) if Path(name).exists() else {}


def shares(stacks: str) -> dict[str, float]:
    samples = Counter[str]()
    for stack, _, count in (line.rpartition(" ") for line in stacks.splitlines()):
        samples[next(part for part in PARTS if re.search(PARTS[part], stack))] += int(count)
    return {part: round(count / samples.total(), 3) for part, count in samples.most_common()}
