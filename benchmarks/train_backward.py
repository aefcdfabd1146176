"""Does the trainer's own backward pass pay, against one call of torch's autograd?

It moves weight gradients to the thread that plays. A run waits for its busier thread, so the table
gives each thread's CPU seconds, which other work on the machine hardly changes.

    python -m benchmarks.train_backward
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from evalsvc_trainer.dqn import hardware, learner
from evalsvc_trainer.dqn.backward import Backward
from evalsvc_trainer.history import History
from evalsvc_trainer.training import train

from benchmarks.timing import print_table

SETTINGS = {"env": "ALE/Breakout-v5", "steps": 1280, "warmup": 128, "checkpoints": 1, "threads": 1}
FIRST_TIMED_STEP = 256
PASSES = {"ours": Backward, "autograd": lambda network, _: Backward(network, None)}


def seconds(algo: str, backward: str) -> list[str]:
    clocks = []

    def note(history: History, _: int) -> None:
        if history.step >= FIRST_TIMED_STEP:
            own = time.thread_time()
            clocks.append((own, time.process_time() - own, time.perf_counter()))

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(learner, "Backward", PASSES[backward]),
    ):
        train(
            folder, db=Path(folder, "new.duckdb"), device="cpu", watch=note, algo=algo, **SETTINGS
        )
    return [f"{last - first:.1f}" for first, last in zip(clocks[0], clocks[-1], strict=True)]


if __name__ == "__main__":
    hardware.keep_freed_memory()
    print_table(
        ["Algorithm", "Backward pass", "Learner's CPU s", "Other thread's CPU s", "Wall s"],
        ([algo, way, *seconds(algo, way)] for algo in ("dqn", "dueling-double") for way in PASSES),
    )
