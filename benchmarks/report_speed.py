"""Times the figure and the report, and the share of `evaluate` that diagnostics take.

    python -m benchmarks.report_speed [--folder DIR] [--episodes N] [AGENT...]

With --folder, stores are kept there, and an agent that has one is not evaluated again.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import evalsvc
from benchmarks.timing import EVALSVC, PONG, SHARED, print_table, timed

UNITS = "gamma = 0.99\nlife_loss_terminal = false\n"
AGENTS = {
    "pong": (PONG, 'env = "PongNoFrameskip-v4"\nreward_clip = true'),
    "enduro": (
        SHARED / "atari" / "xjh_dueling_ddqn_enduro.pth",
        'env = "EnduroNoFrameskip-v4"\nreward_clip = true',
    ),
    "c51": (
        SHARED / "torch" / "xjh_c51_lunarlander.pth",
        'env = "LunarLander-v3"\nreward_clip = false\nhead = "categorical"\n'
        "v_min = -100\nv_max = 100",
    ),
    "cartpole": (SHARED / "torch" / "xjh_dueling_cartpole.pth", 'env = "CartPole-v1"'),
}


def evaluate_with_a_stopwatch(checkpoint: str, options: dict[str, Any]) -> None:
    """Prints the seconds spent in diagnostics, which is steadier than a difference of two runs."""
    from evalsvc.evaluation.diagnose import Diagnosis

    seconds = 0.0

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal seconds
            start = time.perf_counter()
            result = method(*arguments)
            seconds += time.perf_counter() - start
            return result

        return call

    for name in ("add", "finish"):
        setattr(Diagnosis, name, clocked(getattr(Diagnosis, name)))
    evalsvc.evaluate(checkpoint, **options)
    print(seconds)


def measure(name: str, folder: Path, episodes: int) -> list[str]:
    checkpoint, settings = AGENTS[name]
    db, spec, page = folder / name / "s.duckdb", folder / f"{name}.toml", folder / f"{name}.html"
    diagnostics = "not run"
    if not db.exists():
        spec.write_text(UNITS + settings)
        options = json.dumps({"db": str(db), "spec": str(spec), "episodes": episodes})
        run = timed(sys.executable, "-m", __spec__.name, "--child", checkpoint, options)
        spent = float(run.output)
        diagnostics = f"{spent:.2f} of {run.seconds:.1f} s ({spent / (run.seconds - spent):.1%})"
    first = "SELECT steps FROM episodes WHERE episode = 0 LIMIT 1"
    steps = int(timed(*EVALSVC, "sql", first, "--csv", "--db", db).output.split()[1])
    plot = (*EVALSVC, "plot", "latest", "--db", db, "-o", folder / f"{name}.png", "--step")
    figures = [f"{timed(*plot, step).seconds:.1f} s" for step in (steps // 2, steps - 1)]
    report = timed(*EVALSVC, "report", "latest", "--db", db, "-o", page)
    size = f"{page.stat().st_size / 1e6:.1f} MB"
    return [name, diagnostics, f"{steps:,}", *figures, f"{report.seconds:.1f} s", size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", default=list(AGENTS))
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--episodes", type=int, default=30)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return evaluate_with_a_stopwatch(arguments.child[0], json.loads(arguments.child[1]))
    header = ("Agent", "Diagnostics", "Episode's steps", "Figure, middle", "Figure, last step")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        rows = (measure(name, folder, arguments.episodes) for name in arguments.agents)
        print_table((*header, "Report", "Its size"), rows)


if __name__ == "__main__":
    main()
