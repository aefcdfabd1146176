"""What the server runs in child processes; `task_process.py` is the other end.

A task replies in JSON: any progress, then a result or an error. Each imports only what it needs,
since a query should not wait for the plotting libraries.
"""

import json
import math
import os
import resource
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from evalsvc.system.child_process import Channel
from evalsvc.system.errors import BadInput, InternalError, MachineError, NotFound, explained

if TYPE_CHECKING:
    from evalsvc.rollout.pool import Progress

SQL_MEMORY_BYTES = 1 << 30
SQL_MAX_ROWS = 10_000
SQL_MAX_ANSWER_BYTES = 32 << 20

_server: Channel


def evaluation(checkpoint: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.evaluate import evaluate

    return {"run_id": evaluate(Path(checkpoint), progress=_tell_progress, **options).run_id}


def gate(checkpoint: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.gate import gate

    verdict = gate(Path(checkpoint), progress=_tell_progress, **options)
    reasons = " ".join(f"{rule.rule}: {rule.reason}" for rule in verdict.rules)
    return verdict.model_dump(include={"run_id", "verdict_id", "outcome"}) | {"message": reasons}


def query(sql: str, seconds: float, db: str, output: str) -> None:
    from evalsvc.api.sql import limited_query
    from evalsvc.store.errors import StoreLocked

    # DuckDB's own limits miss some memory and some loops; the kernel's miss none.
    address_space = psutil.Process().memory_info().vms + 2 * SQL_MEMORY_BYTES
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_CPU, math.ceil(sum(os.times()[:2]) + seconds) + 1)
    _limit(resource.RLIMIT_AS, address_space)
    try:
        answer = limited_query(
            sql, Path(db), seconds=seconds, memory_bytes=SQL_MEMORY_BYTES, max_rows=SQL_MAX_ROWS
        )
        text = json.dumps(answer._asdict())
    except StoreLocked:
        raise
    except (MachineError, MemoryError):
        raise BadInput("The query ran out of memory. Narrow it with WHERE.") from None
    if len(text) > SQL_MAX_ANSWER_BYTES:
        raise BadInput(f"The answer is over {SQL_MAX_ANSWER_BYTES >> 20} MiB. Select less.")
    Path(output).write_text(text)


def report(runs: list[str], db: str, output: str) -> None:
    from evalsvc.api.report import report

    report(runs, output, db=db)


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


def _tell_progress(progress: "Progress") -> None:
    _tell(progress={"done": progress.episodes_done, "total": progress.episodes})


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
