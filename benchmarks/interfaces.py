"""Each feature through each interface that has it, on a small and a large input.

The command line and the container are whole processes. Python is a call in a process that has
made one before, and HTTP a request to a running server. Each has a store of its own, and goes down
the table in order, so later rows may reuse episodes. `make image-cpu` builds the image.
"""

import io
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import evalsvc
from benchmarks.agents import untrained_atari
from benchmarks.timing import EVALSVC, ROOT, print_table, timed
from evalsvc.api.export import export
from evalsvc.api.inspect import inspect
from evalsvc.api.plot import plot
from evalsvc.api.replay import replay
from evalsvc.api.report import report
from evalsvc.api.sql import write_query
from tests.service.processes import Server

IMAGE = "evalsvc:cpu"
QUERY = "SELECT action, avg(value) FROM states GROUP BY ALL"
FEATURES = (
    *("inspect", "export", "evaluate", "gate", "compare"),
    *("verify", "sql", "plot", "replay", "report"),
)
Calls = dict[str, Callable[[], object]]


@dataclass(frozen=True)
class Case:
    """Two checkpoints of one game, which need no flags."""

    first: Path
    second: Path
    episodes: int


def by_command(case: Case, folder: Path, program: tuple[object, ...]) -> Calls:
    db, size = ("--db", folder / "s.duckdb"), ("--episodes", case.episodes)
    words = {
        "inspect": (case.first,),
        "export": (case.first, "-o", folder / "model.onnx"),
        "evaluate": (case.first, *size, *db),
        "gate": (case.second, "--max-error", 1e-3, *size, *db),
        "compare": (case.first, case.second, *size, *db),
        "verify": ("latest", *db),
        "sql": (QUERY, *db),
        "plot": ("latest", "-o", folder / "state.png", *db),
        "replay": ("latest", "-o", folder / "episode.mp4", *db),
        "report": ("latest", "-o", folder / "report.html", *db),
    }
    return {name: partial(timed, *program, name, *rest) for name, rest in words.items()}


def by_python(case: Case, folder: Path) -> Calls:
    db = folder / "s.duckdb"
    play = {"db": db, "episodes": case.episodes}
    return {
        "inspect": lambda: inspect(case.first),
        "export": lambda: export(case.first, folder / "model.onnx"),
        "evaluate": lambda: evalsvc.evaluate(case.first, **play),
        "gate": lambda: evalsvc.gate(case.second, max_error=1e-3, **play),
        "compare": lambda: evalsvc.compare([case.first, case.second], **play),
        "verify": lambda: evalsvc.verify("latest", db=db),
        "sql": lambda: write_query(QUERY, db, io.StringIO()),
        "plot": lambda: plot("latest", folder / "state.png", db=db),
        "replay": lambda: replay("latest", folder / "episode.mp4", db=db),
        "report": lambda: report("latest", folder / "report.html", db=db),
    }


def by_http(case: Case, server: Server) -> Calls:
    runs: list[str] = []

    def job(route: str, checkpoint: Path, **fields: object) -> None:
        spec = checkpoint.with_suffix(".toml")
        files = {"spec": spec} if spec.exists() else {}
        started = server.start(checkpoint, route, files, episodes=case.episodes, **fields)
        finished = server.finished(started)
        assert finished["state"] == "done", finished["message"]
        runs.append(finished["run_id"])

    def get(path: str) -> None:
        server.http.get(f"/api/{path}").raise_for_status()

    return {
        "evaluate": lambda: job("evaluations", case.first),
        "gate": lambda: job("gates", case.second, max_error=1e-3),
        "compare": lambda: get(f"comparison?first={runs[0]}&second={runs[1]}"),
        "sql": lambda: server.sql(QUERY).raise_for_status(),
        "plot": lambda: get("runs/latest/figure.png"),
        "report": lambda: get("report?run=latest"),
    }


def seconds(call: Callable[[], object] | None) -> str:
    if call is None:
        return ""
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.2f}"


def image_is_built() -> bool:
    engine = shutil.which(os.environ.get("ENGINE", ""))
    probe = [engine, "image", "inspect", IMAGE]
    return bool(engine) and subprocess.run(probe, capture_output=True).returncode == 0


def rows(case: Case, scratch: Path) -> Iterator[list[str]]:
    def folder() -> Path:
        return Path(tempfile.mkdtemp(dir=scratch))

    mounted = (ROOT / "scripts/engine-run", "-v", f"{scratch}:{scratch}:z", "-w", scratch, IMAGE)
    with Server(folder() / "s.duckdb") as server:
        interfaces = (
            by_command(case, folder(), EVALSVC),
            by_python(case, folder()),
            by_http(case, server),
            by_command(case, folder(), mounted) if image_is_built() else {},
        )
        for feature in FEATURES:
            yield [f"`{feature}`", *(seconds(calls.get(feature)) for calls in interfaces)]


def small(scratch: Path) -> Case:
    places = ("--out", scratch / "run", "--db", scratch / "training.duckdb", "--json")
    timed(*EVALSVC, "train", "--env", "CartPole-v1", "--algo", "c51", "--steps", 10_000, *places)
    *_, first, second = sorted((scratch / "run").glob("step-*.pt"))
    return Case(first, second, episodes=10)


def large(scratch: Path) -> Case:
    env, files = "ALE/Qbert-v5", []
    for seed in range(2):
        files.append(untrained_atari(scratch / f"qbert-{seed}.pt", env, "Nature", seed))
        spec = f'env = "{env}"\ngamma = 0.99\nreward_clip = true\nlife_loss_terminal = true\n'
        files[-1].with_suffix(".toml").write_text(spec)
    return Case(*files, episodes=30)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cases = {"CartPole, 10 episodes": small(scratch), "Qbert, 30 episodes": large(scratch)}
        for warm_up in by_python(cases["CartPole, 10 episodes"], scratch).values():
            warm_up()
        for title, case in cases.items():
            header = (f"Seconds: {title}", "CLI", "Python", "HTTP", "Container")
            print_table(header, rows(case, scratch))
