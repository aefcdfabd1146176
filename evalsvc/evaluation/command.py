"""The command line that makes a run again."""

import shlex
from collections.abc import Sequence

from evalsvc.spec.env_kwargs import kwargs_texts
from evalsvc.spec.options import EvaluateOptions
from evalsvc.system.user_code import code_name

CHANGE_NO_RESULT = {"workers", "cluster", "db", "evidence", "no_cache", "step_timeout"}


def evaluate_command(checkpoint: str, options: EvaluateOptions, seeds: Sequence[int]) -> str:
    words = ["evalsvc", "evaluate", checkpoint]
    options = options.model_copy(update={"seed": seeds[0], "episodes": len(seeds)})
    for name, value in options:
        if (
            name in (*CHANGE_NO_RESULT, "env_module")
            or value == EvaluateOptions.model_fields[name].default
        ):
            continue
        flag = name.replace("_", "-")
        if name == "tags":
            words += [word for tag in value.items() for word in ("--tag", "=".join(tag))]
        elif name == "env_kwargs":
            words += [word for text in kwargs_texts(value) for word in ("--env-kwarg", text)]
        elif name == "info":
            words += [word for key in value for word in ("--info", key)]
        elif name == "env" and options.env_module:
            words += ["--env", f"{options.env_module}:{value}"]
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            words += [f"--{flag}", *map(str, value)]
        else:
            words += [f"--{flag}", code_name(value) if callable(value) else str(value)]
    return shlex.join(words)
