"""Runs one task in a process group of its own, which cannot harm or outlive the server."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from evalsvc.system.errors import BadInput, MachineError, NotFound

TOKEN_VARIABLE = "EVALSVC_TOKEN"


class TaskDied(MachineError):
    """The process ended with no answer."""


class TaskProcess:
    """Calls `evalsvc.service.tasks.<task>(**arguments)`, working in `folder`.

    Its standard input stays open, and the task ends when that closes.
    """

    def __init__(self, task: str, arguments: dict[str, Any], folder: Path) -> None:
        # With a safe path, nothing in the working folder can be imported.
        environment = os.environ | {"PYTHONSAFEPATH": "1", TOKEN_VARIABLE: ""}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "evalsvc.service.tasks"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=environment,
            start_new_session=True,
        )
        self._request = json.dumps({"task": task, "arguments": arguments}, default=str) + "\n"

    def answer(self, on_progress: Callable[[Any], None] = lambda _: None) -> Any:
        """Wait for the task's result, or raise its error."""
        last: dict[str, Any] = {}
        with self._process as process:
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError):
                    os.write(process.stdin.fileno(), self._request.encode())
                for line in process.stdout:
                    if line.endswith(b"\n") and "progress" in (last := json.loads(line)):
                        on_progress(last["progress"])
            finally:
                self.kill()
        if "result" in last:
            return last["result"]
        if last.get("error") == NotFound.__name__:
            raise NotFound(last["message"])
        if "error" in last:
            kind = BadInput if last["exit_code"] == BadInput.exit_code else MachineError
            raise kind(last["message"])
        raise TaskDied(
            f"Its process ended with status {process.returncode} and no result. "
            "The machine may be out of memory; see the server's log."
        )

    def kill(self) -> None:
        # Until the process is waited for, no other group can take its id.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
