"""What the server runs apart from itself; `apart.py` is the other end.

Reads one request, and writes lines of JSON: any progress, then a result or an error. Each task
imports only what it needs, since a query should not wait for the plotting libraries.
"""

import json
import math
import os
import resource
import signal
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from evalsvc.system.errors import BadInput, EvalsvcError, MachineError

if TYPE_CHECKING:
    from evalsvc.rollout.pool import Progress

SQL_MEMORY_BYTES = 1 << 30
SQL_MAX_ROWS = 10_000
SQL_MAX_ANSWER_BYTES = 32 << 20
ANSWERS = 3
"""The descriptor to which standard output is moved, so that nothing printed can spoil it."""


def evaluation(checkpoint: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.evaluate import evaluate

    return {"run_id": evaluate(checkpoint, progress=_tell_progress, **options).run_id}


def gate(checkpoint: str, options: dict[str, Any]) -> dict[str, Any]:
    from evalsvc.api.gate import gate

    verdict = gate(checkpoint, progress=_tell_progress, **options)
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
    os.write(ANSWERS, json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")


def _tell_progress(progress: "Progress") -> None:
    _tell(progress={"done": progress.episodes_done, "total": progress.episodes})


def _limit(which: int, amount: int) -> None:
    with suppress(ValueError):  # it is lower already, or macOS lacks it
        resource.setrlimit(which, (amount, amount))


def _end_with_the_server() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    os.dup2(1, ANSWERS, inheritable=False)
    os.dup2(2, 1)
    # When memory runs out, the kernel ends this rather than the server.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if not (line := sys.stdin.readline()):
        return
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    request = json.loads(line)
    try:
        _tell(result=globals()[request["task"]](**request["arguments"]))
    except EvalsvcError as error:
        _tell(error=type(error).__name__, exit_code=error.exit_code, message=str(error))
    except Exception as error:
        traceback.print_exc()
        _tell(error="", exit_code=None, message=f"It failed with {error!r}. See the server's log.")
    os._exit(0)


if __name__ == "__main__":
    main()
