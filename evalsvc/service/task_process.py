"""Runs one task in a child process, which cannot harm or outlive the server."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from evalsvc.service.tasks import run_task
from evalsvc.system.child_process import start_child
from evalsvc.system.errors import BadInput, InternalError, MachineError, NotFound

TOKEN_VARIABLE = "EVALSVC_TOKEN"
ERRORS = {kind.__name__: kind for kind in (NotFound, BadInput, InternalError, MachineError)}


class TaskProcess:
    """Calls `evalsvc.service.tasks.<task>(**arguments)`, working in `folder`."""

    def __init__(self, task: str, arguments: dict[str, Any], folder: Path) -> None:
        plain = json.loads(json.dumps(arguments, default=str))
        self._process = start_child(partial(run_task, task, plain), {TOKEN_VARIABLE: ""}, folder)
        self.kill = self._process.kill

    def answer(self, on_progress: Callable[[Any], None] = lambda _: None) -> Any:
        """Wait for the task's result, or raise its error, or `ChildDied`."""
        with self._process as process:
            # JSON, not pickle: the task reads uploads, so its replies are not trusted.
            while "progress" in (reply := json.loads(process.children[0].receive_bytes())):
                on_progress(reply["progress"])
        if "error" in reply:
            raise ERRORS[reply["error"]](reply["message"])
        return reply["result"]
