"""The failures that a user can act on. Each message gives the cause and the next step."""

import traceback


class EvalsvcError(Exception):
    """A failure that is shown as one message, with no traceback."""

    exit_code: int


class BadInput(EvalsvcError):
    """A file, option or setting is wrong."""

    exit_code = 2


class NotFound(BadInput):
    """No stored run, verdict or job has that id."""


class MachineError(EvalsvcError):
    """The machine cannot do the job: no CUDA, a full disk, a lost worker."""

    exit_code = 4


class InternalError(EvalsvcError):
    """A fault in evalsvc itself."""

    exit_code = 5


def explained(error: BaseException) -> EvalsvcError:
    """Any exception as a failure with the right exit status, which is never a failed gate's."""
    if isinstance(error, EvalsvcError):
        return error
    if isinstance(error, MemoryError):
        return MachineError("Out of memory. Use fewer --workers, or a larger machine.")
    if isinstance(error, OSError):
        return MachineError(f"{error}. Check permissions, disk space and memory.")
    if isinstance(error, SystemExit):
        return BadInput(f"Your code called sys.exit({error.code!r}). Have it raise an error.")
    trace = "".join(traceback.format_exception(error))
    return InternalError(f"This is a fault in evalsvc. Please report it, with this:\n{trace}")
