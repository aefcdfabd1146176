"""How a model is named and called. It loads no ONNX Runtime, which only workers need."""

import types
from collections.abc import Coroutine, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@types.coroutine
def pause() -> Generator[None, None, None]:
    """Lets the worker turn to its other episodes. There is no event loop: it resumes us itself."""
    yield


def finish[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run it to its end, with nothing else to do at its pauses."""
    try:
        while True:
            coroutine.send(None)
    except StopIteration as end:
        result: Result = end.value
        return result


@dataclass(frozen=True, slots=True)
class ModelKey:
    """All that decides a model's sessions. Its file is named by its hash."""

    path: Path
    provider: str
    tf32: bool = False
