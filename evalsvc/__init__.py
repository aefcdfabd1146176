"""Fast, reproducible evaluation of reinforcement-learning checkpoints."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalsvc.api.compare import compare
    from evalsvc.api.evaluate import evaluate, evaluate_many
    from evalsvc.api.gate import gate
    from evalsvc.api.notebook.evaluated_run import open_run
    from evalsvc.api.notebook.load import load
    from evalsvc.api.notebook.queries import curves, runs, sql
    from evalsvc.api.select import select
    from evalsvc.api.suites.evaluate_suite import suite
    from evalsvc.api.sweep import sweep
    from evalsvc.api.verify import verify
    from evalsvc.system.errors import BadInput, MachineError

# ONNX Runtime reports to its maker unless this is set before its import. Children inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "MachineError",
    "compare",
    "curves",
    "evaluate",
    "evaluate_many",
    "gate",
    "load",
    "open_run",
    "runs",
    "select",
    "sql",
    "suite",
    "sweep",
    "verify",
]

# Loaded on first use, so that `--help` and rollout workers pay for none of it.
_HOMES = {
    "BadInput": "system.errors",
    "MachineError": "system.errors",
    "compare": "api.compare",
    "evaluate": "api.evaluate",
    "evaluate_many": "api.evaluate",
    "gate": "api.gate",
    "curves": "api.notebook.queries",
    "runs": "api.notebook.queries",
    "sql": "api.notebook.queries",
    "load": "api.notebook.load",
    "open_run": "api.notebook.evaluated_run",
    "select": "api.select",
    "suite": "api.suites.evaluate_suite",
    "sweep": "api.sweep",
    "verify": "api.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'evalsvc' has no attribute {name!r}")
    return getattr(import_module(f"evalsvc.{_HOMES[name]}"), name)
