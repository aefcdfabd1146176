"""What the server runs in child processes; `task_process.py` is the other end.

A task replies in JSON: any progress, then a result or an error. Each imports only what it needs,
since a query should not wait for the plotting libraries.
"""

import json
import math
import os
import resource
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from evalsvc.service.progress import EpisodeCounter
from evalsvc.spec.gate import GateOptions
from evalsvc.spec.numbers import number
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.child_process import Channel
from evalsvc.system.errors import BadInput, InternalError, MachineError, NotFound, explained

SQL_MEMORY_BYTES = 1 << 30
SQL_MAX_ANSWER_BYTES = 32 << 20
SQL_MAX_FILE_BYTES = 128 << 20
MOST_CONDITIONS = 5
READINGS_TOLD = 5

_server: Channel


def evaluation(upload: str, options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("robustness", False):
        return _robustness(upload, options)
    from evalsvc.api.evaluate import evaluate

    progress = EpisodeCounter(EvaluateOptions.checked(options, "Options").episodes, _tell_progress)
    run = evaluate(Path(upload), progress=progress, **options)
    unknown = run.gap.null_reason and f"The gap is not known. {run.gap.null_reason}"
    return {"run_id": run.run_id, "message": unknown}


def _robustness(upload: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.robustness import robustness

    most = MOST_CONDITIONS * EvaluateOptions.checked(options, "Options").episodes
    found = robustness(Path(upload), progress=EpisodeCounter(most, _tell_progress), **options)
    lines = [f"{one.name}: {number(one.score.mean)}, run {one.run_id}" for one in found.conditions]
    lines += [finding.message for finding in found.findings]
    return {"run_id": found.run_id, "message": "\n".join(lines)}


def gate(upload: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.gate import gate

    was_latest = options.pop("baseline_was_latest", False)
    rules = GateOptions.checked(options, "The gate")
    progress = EpisodeCounter(rules.budget * (2 if rules.max_drop else 1), _tell_progress)
    verdict = gate(Path(upload), progress=progress, baseline_was_latest=was_latest, **options)
    reasons = "\n".join(f"{rule.rule}: {rule.reason}" for rule in verdict.rules)
    return verdict.model_dump(include={"run_id", "verdict_id", "outcome"}) | {"message": reasons}


def selection(upload: list[str], options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.select import select

    best = select(upload, progress=EpisodeCounter(None, _tell_progress), **options)
    whole = best.model_dump(mode="json")
    return {"checkpoint": best.winner, "run_id": best.run_id, "selection": whole}


def inspection(upload: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.inspect import inspect
    from evalsvc.checkpoints.reading import as_toml

    found = inspect(Path(upload), **options)
    if found.open and ("env" in options or "env" in found.stated):
        found = inspect(Path(upload), probe=True, **options)
    lines = [f"Format: {found.format}, with {found.parameters:,} parameters."]
    lines += [f"It does not state: {', '.join(found.open)}."] * bool(found.open)
    lines += [
        f"Scores {number(one.score)} with {', '.join(as_toml(one.settings)) or 'its own reading'}"
        for one in found.probed[:READINGS_TOLD]
    ]
    lines += filter(None, [found.problem])
    return {"message": "\n".join(lines), "draft_spec": found.draft_spec}


def query(sql: str, seconds: float, db: str, output: str, **page: Any) -> None:
    from evalsvc.api.sql import limited_query

    with _sql_limits(seconds) as limits:
        text = json.dumps(limited_query(sql, Path(db), **limits, **page)._asdict())
    if len(text) > SQL_MAX_ANSWER_BYTES:
        raise BadInput(f"The answer is over {SQL_MAX_ANSWER_BYTES >> 20} MiB. Select less.")
    Path(output).write_text(text)


def query_file(sql: str, seconds: float, db: str, output: str) -> None:
    from evalsvc.api.sql import write_limited_csv

    with _sql_limits(seconds) as limits:
        write_limited_csv(sql, Path(db), Path(output), max_bytes=SQL_MAX_FILE_BYTES, **limits)


@contextmanager
def _sql_limits(seconds: float) -> Iterator[dict[str, Any]]:
    from evalsvc.store.errors import StoreLocked

    # DuckDB's own limits miss some memory and some loops; the kernel's miss none.
    address_space = psutil.Process().memory_info().vms + 2 * SQL_MEMORY_BYTES
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_CPU, math.ceil(sum(os.times()[:2]) + seconds) + 1)
    _limit(resource.RLIMIT_AS, address_space)
    try:
        yield {"seconds": seconds, "memory_bytes": SQL_MEMORY_BYTES}
    except StoreLocked:
        raise
    except (MachineError, MemoryError):
        limit = f"{SQL_MEMORY_BYTES >> 30} GiB"
        raise BadInput(f"The query took over {limit} of memory. Narrow it with WHERE.") from None


def report(runs: list[str], episodes: list[int], db: str, output: str) -> None:
    from evalsvc.api.report import report
    from evalsvc.report.document import Served
    from evalsvc.service.messages import reworded

    served = Served(advice=partial(reworded, db=Path(db), page=True), home="/", run_pages="/runs/")
    report(runs, output, db=db, episodes=episodes, served=served)


def chart(run: str, name: str, db: str, output: str) -> None:
    from evalsvc.playback.charts import chart

    Path(output).write_bytes(chart(run, name, db=db))


def figure(run: str, state: dict[str, Any], db: str, output: str) -> None:
    from evalsvc.api.plot import plot

    plot(run, output, db=db, **state)


def comparison(runs: list[str], options: dict[str, Any], db: str, output: str) -> None:
    from evalsvc.api.compare import compare

    Path(output).write_text(compare(runs, **options).model_dump_json(), encoding="utf-8")


def _tell(**message: Any) -> None:
    # A message may quote an upload's broken text, which the server could neither save nor send.
    _server.send_bytes(json.dumps(message, ensure_ascii=False).encode(errors="replace"))


def _tell_progress(done: int, total: int | None) -> None:
    _tell(progress={"done": done, "total": total})


def _limit(which: int, amount: int) -> None:
    with suppress(ValueError):  # it is lower already, or macOS lacks it
        resource.setrlimit(which, (amount, amount))


def run_task(task: str, arguments: dict[str, Any], server: Channel) -> None:
    global _server
    _server = server
    # When memory runs out, the kernel ends this rather than the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        _tell(result=globals()[task](**arguments))
    except BaseException as error:
        failure = explained(error)
        if isinstance(failure, InternalError):
            traceback.print_exc()
            failure = InternalError(f"It failed with {error!r}. See the server's log.")
        kinds = (NotFound, BadInput, InternalError, MachineError)
        kind = next(kind for kind in kinds if isinstance(failure, kind))
        _tell(error=kind.__name__, message=str(failure))
