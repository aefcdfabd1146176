"""The failures that a user can act on. Each message gives the cause and the next step."""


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
