"""A gate as an assertion, for pytest and unittest."""

from pathlib import Path
from typing import Any

from evalsvc.api.gate import gate
from evalsvc.spec.results.verdict import Verdict


def assert_gate(checkpoint: str | Path, **options: Any) -> Verdict:
    """Run `evalsvc.gate` and fail the test with each rule's reason unless it passes.

    Undecided fails the test too: nothing has been shown.
    """
    __tracebackhide__ = True
    verdict = gate(checkpoint, **options)
    if not verdict.passed:
        raise AssertionError(verdict.summary)
    return verdict
